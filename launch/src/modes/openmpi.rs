//! Open MPI, which speaks only to its own daemons.
//!
//! Rank 0 runs `mpirun`. In place of SSH it gets an agent that writes down each daemon's command, which the
//! first rank of that host then runs. In place of the user's command it gets a stand-in, which writes down
//! the variables that it was given and waits. Each rank runs the real command with those variables, so
//! output, exit codes and GPUs are handled as in every other mode.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::{Duration, Instant},
};

use crate::{Error, rank::Member};

/// It is called as SSH would be: with a host, and the words of a command for a shell.
const AGENT: &str = r#"#!/bin/sh
file="$WHIMBREL_OPENMPI_FOLDER/daemon-$1"
shift
printf '%s' "$*" > "$file.part" && mv "$file.part" "$file"
"#;

const STAND_IN: &str = r#"file="$WHIMBREL_OPENMPI_FOLDER/rank-$OMPI_COMM_WORLD_RANK"
mkfifo "$file.end" && env -0 > "$file.part" && mv "$file.part" "$file" && read -r end < "$file.end""#;

/// The rest of a stand-in's environment is its daemon's, which belongs to another rank.
const VARIABLE_PREFIXES: [&str; 5] = ["OMPI_", "OPAL_", "ORTE_", "PMIX_", "PRTE_"];

const START_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) fn run(member: &mut Member<'_>) -> Result<(), Error> {
    member.require_module(&["mpi4py", "horovod", "torch"])?;
    let mpirun = find_mpirun(member)?;
    let own_folder = (member.place.local_rank == 0)
        .then(|| tempfile::Builder::new().prefix("whimbrel-").tempdir())
        .transpose()?;
    let folders = member.exchange(&own_folder.as_ref().map(|folder| folder.path().to_owned()))?;
    let folder = folders[member.host().first_rank].clone().unwrap_or_default();
    member.set("WHIMBREL_OPENMPI_FOLDER", folder.display());
    member.set_default("OMPI_MCA_orte_tmpdir_base", folder.display());
    member.set_default("PRTE_MCA_prte_tmpdir_base", folder.display());
    member.name_interface(&[
        "OMPI_MCA_oob_tcp_if_include",
        "OMPI_MCA_btl_tcp_if_include",
        "NCCL_SOCKET_IFNAME",
    ])?;
    // Version 5 refuses loopback on a host that has another interface.
    if !member.ip().is_loopback() {
        member.name_interface(&["PRTE_MCA_prte_if_include"])?;
    }

    let daemons = if member.place.rank == 0 { start_mpirun(member, mpirun, &folder)? } else { Vec::new() };
    let daemons = member.exchange(&daemons)?.swap_remove(0);
    if member.place.local_rank == 0 && member.host_index() > 0 {
        let command = daemons[member.host_index() - 1].clone();
        member.start_helper("daemon", vec!["sh".into(), "-c".into(), command])?;
    }

    let file = folder.join(format!("rank-{}", member.place.rank));
    for entry in wait_for_file(member, &file)?.split('\0') {
        if let Some((name, value)) = entry.split_once('=')
            && VARIABLE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        {
            member.set(name, value);
        }
    }
    member.run_command()?;
    // Opened for reading too, so that it does not wait for a stand-in that has gone.
    let mut end = File::options().read(true).write(true).open(file.with_extension("end"))?;
    end.write_all(b"\n")?;
    member.barrier()?;
    // Only mpirun knows whether every process called MPI_Finalize.
    member.processes.wait_for_helpers()?;
    member.barrier()
}

/// The one beside the command, as in a conda environment, or else the one on the PATH.
fn find_mpirun(member: &Member<'_>) -> Result<String, Error> {
    let hint = "install Open MPI on every host and put it on the PATH; MPICH needs --mode mpi";
    let preflight = member.preflight();
    let beside = preflight.program(&member.launch.command[0], hint)?.with_file_name("mpirun");
    let mpirun = if beside.is_file() { beside } else { preflight.program("mpirun", hint)? };
    let version = preflight.ask(&mpirun, &["--version"])?.stdout;
    if !String::from_utf8_lossy(&version).contains("Open MPI") {
        let cause = format!("{} on {} is not Open MPI's", mpirun.display(), preflight.hostname);
        return Err(Error::refused(cause, hint));
    }
    Ok(mpirun.display().to_string())
}

/// Returns the command of the daemon for each host after the first.
fn start_mpirun(member: &mut Member<'_>, mpirun: String, folder: &Path) -> Result<Vec<String>, Error> {
    let (agent, hostfile) = (folder.join("agent"), folder.join("hosts"));
    fs::write(&agent, AGENT)?;
    fs::set_permissions(&agent, fs::Permissions::from_mode(0o700))?;
    let name =
        |host: usize| if host == 0 { "localhost".into() } else { member.hosts.all[host].ip.to_string() };
    let others: Vec<_> = (1..member.hosts.all.len()).map(name).collect();
    // A gang's ranks fill one host after another, as mpirun's do.
    let runs = member.hosts.of_rank.chunk_by(PartialEq::eq);
    fs::write(
        &hostfile,
        runs.map(|run| format!("{} slots={}\n", name(run[0]), run.len())).collect::<String>(),
    )?;

    // Version 4 and version 5 each have a name for these, and ignore the other's.
    for (prefix, component) in [("OMPI_MCA", "rsh"), ("PRTE_MCA", "ssh")] {
        member.set(&format!("{prefix}_plm"), component);
        member.set(&format!("{prefix}_plm_{component}_agent"), agent.display());
        member.set(&format!("{prefix}_plm_{component}_no_tree_spawn"), 1);
        // A worker may run inside a batch job, whose hosts are not those of this launch.
        member.set(&format!("{prefix}_ras"), "^slurm,tm,pbs,lsf,gridengine");
    }
    let mut command = vec![mpirun];
    let mut add = |words: &[&str]| command.extend(words.iter().map(|word| word.to_string()));
    // The ranks run as the worker's user, whoever that is, and on the slots that the scheduler booked.
    add(&["--allow-run-as-root", "--bind-to", "none", "--leave-session-attached"]);
    add(&["--hostfile", &hostfile.display().to_string(), "--map-by", "slot", "--wdir", "/"]);
    add(&["-n", &member.place.size.to_string(), "sh", "-c", STAND_IN]);
    member.start_helper("mpirun", command)?;
    others.iter().map(|host| wait_for_file(member, &folder.join(format!("daemon-{host}")))).collect()
}

fn wait_for_file(member: &mut Member<'_>, file: &Path) -> Result<String, Error> {
    let began = Instant::now();
    loop {
        match fs::read(file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => member.processes.pause()?,
            read => return Ok(String::from_utf8_lossy(&read?).into_owned()),
        }
        if began.elapsed() > START_TIMEOUT {
            let cause = format!("Open MPI did not start within {START_TIMEOUT:?}");
            return Err(Error::refused(cause, "check that every host can reach the others on any TCP port"));
        }
    }
}
