//! PyTorch's `env://` rendezvous.

use crate::{Error, interpreter, rank::Member};

const USE_AGENT_STORE: &str = "TORCHELASTIC_USE_AGENT_STORE";

/// Rank 0's own store would listen on every interface. This one is given its socket.
const STORE: &str = "\
import os, signal, socket
host, port = os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT'])
listener = socket.create_server((host, port), family=socket.AF_INET6 if ':' in host else socket.AF_INET)
from torch.distributed import TCPStore
store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
signal.pause()";

pub(super) fn run(member: &mut Member<'_>) -> Result<(), Error> {
    member.require_module(&["torch"])?;
    let place = member.place;
    member.set("MASTER_ADDR", member.coordinator.ip());
    member.set("MASTER_PORT", member.coordinator.port());
    member.set("RANK", place.rank);
    member.set("WORLD_SIZE", place.size);
    // Scripts take LOCAL_RANK for a device's number, so a rank that sees only its own GPUs is a node.
    let (node, local_rank, local_size) = match member.devices {
        [] => (member.host_index() as u32, place.local_rank, place.local_size),
        _ => (place.rank, 0, 1),
    };
    member.set("GROUP_RANK", node);
    member.set("LOCAL_RANK", local_rank);
    member.set("LOCAL_WORLD_SIZE", local_size);
    member.name_interface(&["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"])?;
    member.barrier()?;

    let wanted = member.launch.environment.get(USE_AGENT_STORE).is_none_or(|value| value == "True");
    if let Some(python) = interpreter::python(&member.launch.command).filter(|_| wanted) {
        member.set(USE_AGENT_STORE, "True");
        member.set("TORCHELASTIC_RESTART_COUNT", 0);
        if place.rank == 0 {
            member.start_helper("store", [python, "-c", STORE].map(String::from).into())?;
        }
    }
    member.run_command()?;
    member.barrier()
}
