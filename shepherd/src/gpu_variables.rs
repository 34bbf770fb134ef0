//! Names a rank's GPUs in the variables that their vendor's runtime reads.

use mpictl_proto::v1::GpuVendor;

use crate::environment::Environment;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";

/// The variables of one vendor.
struct Variables {
    /// These hold the names of the rank's GPUs.
    named: &'static [&'static str],
    /// These choose among the GPUs that the named ones leave, so they count from 0.
    renumbered: &'static [&'static str],
}

/// Scripts read `CUDA` or `ROCR` on any node, so each vendor has both.
fn variables(vendor: GpuVendor) -> Variables {
    match vendor {
        GpuVendor::Nvidia | GpuVendor::Unknown => {
            Variables { named: &[CUDA, ROCR], renumbered: &[] }
        }
        GpuVendor::Amd => Variables {
            named: &[ROCR],
            renumbered: &[CUDA, "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"],
        },
        GpuVendor::Intel => Variables { named: &["ZE_AFFINITY_MASK", CUDA, ROCR], renumbered: &[] },
    }
}

/// Removes the vendor's variables from what ranks share, since each rank gets its own.
pub fn remove(vendor: GpuVendor, env: &mut Environment) {
    let Variables { named, renumbered } = variables(vendor);
    for name in named.iter().chain(renumbered) {
        env.remove(name);
    }
}

/// Returns the `NAME=value` entries for a rank. `gpus` holds the names of its GPUs, with commas between.
pub fn entries(vendor: GpuVendor, gpus: &str) -> Vec<String> {
    let Variables { named, renumbered } = variables(vendor);
    let count = gpus.split_terminator(',').count();
    let numbers = (0..count).map(|number| number.to_string()).collect::<Vec<_>>().join(",");
    let named = named.iter().map(|name| format!("{name}={gpus}"));
    named.chain(renumbered.iter().map(|name| format!("{name}={numbers}"))).collect()
}
