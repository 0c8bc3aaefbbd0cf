//! JAX. It reads a process's rank only from the variables of a launcher that it knows, so it is given
//! those of Open MPI.

use crate::{Error, rank::Member};

pub(super) fn run(member: &mut Member<'_>) -> Result<(), Error> {
    member.require_module(&["jax"])?;
    let (place, coordinator) = (member.place, member.coordinator);
    member.set("JAX_COORDINATOR_ADDRESS", coordinator);
    member.set("JAX_COORDINATOR_BIND_ADDRESS", coordinator);
    let scheme = if coordinator.is_ipv4() { "tcp" } else { "tcp6" };
    member.set("OMPI_MCA_orte_hnp_uri", format!("0.0;{scheme}://{coordinator}"));
    member.set("OMPI_COMM_WORLD_SIZE", place.size);
    member.set("OMPI_COMM_WORLD_RANK", place.rank);
    member.set("OMPI_COMM_WORLD_LOCAL_RANK", place.local_rank);
    if !member.devices.is_empty() {
        // JAX would take its local rank for a device's number, but the rank sees only its own.
        let own: Vec<_> = (0..member.devices.len()).map(|number| number.to_string()).collect();
        member.set("JAX_LOCAL_DEVICE_IDS", own.join(","));
    }
    member.name_interface(&["NCCL_SOCKET_IFNAME"])?;
    member.barrier()?;
    member.run_command()?;
    member.barrier()
}
