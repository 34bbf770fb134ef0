//! Adds devices to each spawned world on its way to the shepherd, and keeps the share's record of them.

use std::io;

use mpictl_proto::v1::{self as pb, order};
use mpictl_shepherd::frame::MAX_FRAME_BYTES;
use prost::Message;

use super::supervisor::{ShareSupervisor, StartError};

/// More than the messages around a world add to its frame.
const WRAPPING_BYTES: usize = 64;

/// Gives a world the devices of its ranks here, or the reason why they cannot have them. Other orders
/// are returned as they are.
pub fn with_devices(share: &ShareSupervisor, mut order: pb::Order) -> pb::Order {
    let Some(order::Kind::World(world)) = &mut order.kind else { return order };
    world.devices = share.context.devices.deal(share.id, world);
    if world.devices.is_some() {
        let failure = match record(share) {
            Err(error) => StartError::Record(error).to_string(),
            Ok(()) if world.encoded_len() + WRAPPING_BYTES > MAX_FRAME_BYTES => {
                StartError::TooLarge.to_string()
            }
            Ok(()) => return order,
        };
        world.devices = Some(pb::WorldDevices { failure, ..Default::default() });
    }
    order
}

/// Frees the devices of ranks that have ended. Call it before the coordinator gets the report.
pub fn free_ended(share: &ShareSupervisor, report: &pb::Report) {
    if share.context.devices.free_ended(share.id, report)
        && let Err(error) = record(share)
    {
        // The next agent frees them when the shepherd repeats its report.
        tracing::warn!(share = %share.id, %error, "cannot record that a world's devices are free");
    }
}

/// Saves the devices of the share's spawned worlds, if the agent has a state directory.
fn record(share: &ShareSupervisor) -> io::Result<()> {
    let Some(store) = &share.context.store else { return Ok(()) };
    let spawns = share.context.devices.spawn_record(share.id);
    store.update(share.id, |record| record.spawn_devices = spawns)
}
