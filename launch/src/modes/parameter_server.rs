//! MXNet's parameter server: one scheduler beside rank 0, and a server beside every rank.

use std::time::Duration;

use crate::{Error, interpreter, rank::Member};

/// MXNet's scheduler and servers end by themselves, a moment after its workers.
const HELPER_GRACE: Duration = Duration::from_secs(2);

pub(super) fn run(member: &mut Member<'_>) -> Result<(), Error> {
    let launch = member.launch;
    let role_command = launch.role_command.clone().unwrap_or_else(|| {
        let python = interpreter::python(&launch.command).unwrap_or("python");
        [python, "-c", "import mxnet"].map(String::from).into()
    });
    member.preflight().command(&role_command)?;
    if launch.role_command.is_none() {
        member.preflight().any_module(&role_command, &["mxnet"], "--mode parameter-server")?;
    }
    member.set("DMLC_NUM_WORKER", member.place.size);
    member.set("DMLC_NUM_SERVER", member.place.size);
    member.set("DMLC_PS_ROOT_URI", member.coordinator.ip());
    member.set("DMLC_PS_ROOT_PORT", member.coordinator.port());
    member.set_default("PS_VERBOSE", 0);
    // Left to itself, a node listens on the first interface that is not loopback.
    if launch.variable("DMLC_INTERFACE").is_none() {
        member.set_default("DMLC_NODE_HOST", member.ip());
    }
    member.barrier()?;

    for role in ["scheduler", "server"].into_iter().skip(usize::from(member.place.rank > 0)) {
        member.set("DMLC_ROLE", role);
        member.start_helper(role, role_command.clone())?;
    }
    member.set("DMLC_ROLE", "worker");
    member.run_command()?;
    member.barrier()?;
    member.processes.end_helpers(HELPER_GRACE)
}
