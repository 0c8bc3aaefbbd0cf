//! A PMI-1 server, through which MPICH's processes exchange their addresses.
//!
//! Each rank serves its own process over a socket pair, one `name=value ...` line at a time. PMI promises
//! that a key is seen only after a barrier, so the ranks share their new keys there and nowhere else.

use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
};

use serde::{Deserialize, Serialize};

use crate::{Error, processes::TICK, rank::Member};

const MAX_LINE_BYTES: usize = 64 << 10;

/// Where a rank's process has come to.
#[derive(Serialize, Deserialize)]
enum Arrival {
    /// A barrier, with the keys that it has put since the last.
    Barrier(Vec<(String, String)>),
    End {
        used_mpi: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Unused,
    Initialised,
    Finalised,
}

#[derive(Debug, PartialEq)]
enum Step {
    Reply(String),
    /// A reply that waits for all ranks.
    Barrier(&'static str),
}

struct Server {
    name: String,
    size: usize,
    stage: Stage,
    keys: HashMap<String, String>,
    unshared: Vec<(String, String)>,
}

pub(super) fn run(member: &mut Member<'_>) -> Result<(), Error> {
    member.require_module(&["mpi4py", "horovod", "torch"])?;
    let place = member.place;
    member.set("PMI_RANK", place.rank);
    member.set("PMI_SIZE", place.size);
    member.set("MPI_LOCALRANKID", place.local_rank);
    member.set("MPI_LOCALNRANKS", place.local_size);
    member.set_default("MPIR_CVAR_CH3_INTERFACE_HOSTNAME", member.ip());
    member.name_interface(&["FI_TCP_IFACE", "FI_SOCKETS_IFACE", "NCCL_SOCKET_IFNAME"])?;
    if member.ip().is_loopback() {
        // Elsewhere it would also hide InfiniBand from UCX.
        member.name_interface(&["UCX_NET_DEVICES"])?;
    }
    member.barrier()?;

    let (own, theirs) = UnixStream::pair()?;
    let mut program = member.program(member.launch.command.clone());
    program.descriptor = Some(("PMI_FD", theirs.into()));
    member.processes.start_command(program, member.launch.mode)?;
    let mut server = Server::new(format!("whimbrel_{}", place.token), &member.hosts.of_rank);
    serve(member, &mut server, &own)?;
    member.processes.wait_for_command()?;

    if server.stage == Stage::Initialised {
        return Err(left_early("MPI_Finalize"));
    }
    let all = member.exchange(&Arrival::End { used_mpi: server.stage != Stage::Unused })?;
    if all.iter().any(|other| matches!(other, Arrival::Barrier(_))) {
        return Err(left_early("MPI_Init"));
    }
    if place.rank == 0 && all.iter().all(|other| matches!(other, Arrival::End { used_mpi: false })) {
        let line =
            "warning: no rank spoke to the PMI server; a program built on Open MPI needs --mode openmpi";
        member.processes.worker.warn(line);
    }
    Ok(())
}

fn left_early(call: &str) -> Error {
    Error::refused(format!("the command exited without calling {call}"), "every rank must call it")
}

/// Answers the process until it ends or closes its socket.
fn serve(member: &mut Member<'_>, server: &mut Server, mut socket: &UnixStream) -> Result<(), Error> {
    socket.set_read_timeout(Some(TICK))?;
    let (mut reader, mut line) = (BufReader::new(socket), Vec::new());
    loop {
        let room = MAX_LINE_BYTES.saturating_sub(line.len()) as u64;
        match reader.by_ref().take(room).read_until(b'\n', &mut line) {
            Ok(_) if line.ends_with(b"\n") => {}
            Ok(_) if line.len() >= MAX_LINE_BYTES => return Err(unsupported("a line of over 64 KiB")),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                member.processes.check()?;
                // A child of the command may hold the socket open.
                if member.processes.command_runs() {
                    continue;
                }
                return Ok(());
            }
            Ok(_) | Err(_) => return Ok(()),
        }
        let reply = match server.answer(String::from_utf8_lossy(&std::mem::take(&mut line)).trim_end())? {
            Step::Reply(reply) => reply,
            Step::Barrier(reply) => {
                let all = member.exchange(&Arrival::Barrier(std::mem::take(&mut server.unshared)))?;
                for (rank, arrival) in all.into_iter().enumerate() {
                    let Arrival::Barrier(keys) = arrival else {
                        return Err(Error::Peer(format!("rank {rank} ended while this one waited for it")));
                    };
                    server.keys.extend(keys);
                }
                reply.into()
            }
        };
        // If the process has gone, its exit status says why.
        let _ = socket.write_all(format!("{reply}\n").as_bytes());
    }
}

fn unsupported(what: &str) -> Error {
    let hint = "--mode mpi serves PMI-1, without MPI_Comm_spawn or a name service";
    Error::refused(format!("the command sent the PMI server {what}"), hint)
}

impl Server {
    fn new(name: String, host_of_rank: &[usize]) -> Self {
        let keys = HashMap::from([("PMI_process_mapping".into(), process_mapping(host_of_rank))]);
        Self { name, size: host_of_rank.len(), stage: Stage::Unused, keys, unshared: Vec::new() }
    }

    fn answer(&mut self, line: &str) -> Result<Step, Error> {
        // A value comes last, and may hold spaces.
        let (head, value) = line.split_once(" value=").unwrap_or((line, ""));
        let field = |name: &str| head.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        Ok(Step::Reply(match (field("cmd"), field("key")) {
            (Some("init"), _) if field("pmi_version") == Some("1") => {
                self.stage = Stage::Initialised;
                // On one host MPICH goes on to wait in shared memory, where no absent rank would be noticed.
                return Ok(Step::Barrier("cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0"));
            }
            (Some("get_maxes"), _) => "cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
            (Some("get_appnum"), _) => "cmd=appnum appnum=0".into(),
            (Some("get_universe_size"), _) => format!("cmd=universe_size size={}", self.size),
            (Some("get_my_kvsname"), _) => format!("cmd=my_kvsname kvsname={}", self.name),
            (Some("put"), Some(key)) => {
                self.keys.insert(key.into(), value.into());
                self.unshared.push((key.into(), value.into()));
                "cmd=put_result rc=0 msg=success".into()
            }
            (Some("get"), Some(key)) => match self.keys.get(key) {
                Some(value) => format!("cmd=get_result rc=0 msg=success value={value}"),
                None => "cmd=get_result rc=-1 msg=key_not_found value=unknown".into(),
            },
            (Some("barrier_in"), _) => return Ok(Step::Barrier("cmd=barrier_out")),
            (Some("finalize"), _) => {
                self.stage = Stage::Finalised;
                "cmd=finalize_ack".into()
            }
            (Some("abort"), _) => {
                let code = field("exitcode").and_then(|code| code.parse().ok()).unwrap_or(1);
                return Err(Error::Exited { what: "the command called MPI_Abort".into(), code });
            }
            _ => return Err(unsupported(&format!("{:?}", head.chars().take(80).collect::<String>()))),
        }))
    }
}

/// Which ranks share a host, as blocks of (first host, hosts, ranks on each).
fn process_mapping(host_of_rank: &[usize]) -> String {
    let mut blocks: Vec<(usize, usize, usize)> = Vec::new();
    for run in host_of_rank.chunk_by(PartialEq::eq) {
        match blocks.last_mut() {
            Some((first, hosts, ranks)) if *first + *hosts == run[0] && *ranks == run.len() => *hosts += 1,
            _ => blocks.push((run[0], 1, run.len())),
        }
    }
    let blocks = blocks.iter().map(|(first, hosts, ranks)| format!("({first},{hosts},{ranks})"));
    format!("(vector,{})", blocks.collect::<Vec<_>>().join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mapping_says_which_ranks_share_a_host() {
        assert_eq!(process_mapping(&[0]), "(vector,(0,1,1))");
        assert_eq!(process_mapping(&[0, 0, 1, 1, 2]), "(vector,(0,2,2),(2,1,1))");
        assert_eq!(process_mapping(&[0, 1, 0, 1]), "(vector,(0,2,1),(0,2,1))");
    }

    #[test]
    fn a_key_is_read_back_whole_and_an_unknown_one_is_an_error_code() {
        let mut server = Server::new("job".into(), &[0, 0]);
        server.answer("cmd=put kvsname=job key=k value=a=b key=c").unwrap();
        let mut reply = |line| match server.answer(line).unwrap() {
            Step::Reply(reply) => reply,
            Step::Barrier(_) => panic!("{line} is no barrier"),
        };
        assert!(reply("cmd=get kvsname=job key=k").ends_with("rc=0 msg=success value=a=b key=c"));
        assert!(reply("cmd=get kvsname=job key=c").contains("rc=-1"));
    }

    #[test]
    fn what_is_not_served_fails_by_name_instead_of_hanging() {
        for line in
            ["mcmd=spawn", "cmd=publish_name service=a port=b", "cmd=init pmi_version=2", "cmd=get", ""]
        {
            let refusal = Server::new("job".into(), &[0]).answer(line).unwrap_err().to_string();
            assert!(refusal.contains(&format!("{line:?}")), "{refusal}");
        }
    }
}
