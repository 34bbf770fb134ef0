//! Finds the node's GPUs: their vendor, and the names by which its runtime knows them.
//!
//! A list in the agent's own environment comes first, since that is how an outer scheduler says which
//! GPUs are ours. Otherwise the agent counts the devices that it may open. Every runtime numbers just
//! those from 0, so the numbers also hold in a container that was given some of its host's GPUs.

use std::fs;
use std::path::Path;

use mpictl_proto::v1::GpuVendor;
use nix::unistd::{AccessFlags, access};

/// On a node that has several vendors' devices and no list, the first of these is taken.
const VENDORS: [GpuVendor; 3] = [GpuVendor::Nvidia, GpuVendor::Amd, GpuVendor::Intel];
const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const INTEL_PCI_ID: &str = "0x8086";
/// The PCI address of the graphics that are built into Intel's processors, which are not counted.
const INTEL_BUILT_IN: &str = "0000:00:02.0";

/// The GPUs that an agent deals out.
#[derive(Debug, Default)]
pub struct Gpus {
    vendor: GpuVendor,
    pub names: Vec<String>,
}

/// Counts the GPUs that this process has been given, or else those that it may open.
pub fn count_gpus() -> u32 {
    Host::this().find().names.len() as u32
}

impl Gpus {
    /// Takes the first `count` of this process's GPUs. If it finds fewer, they are numbered from 0.
    pub fn offer(count: u32) -> Self {
        if count == 0 { Self::default() } else { Host::this().find().first(count as usize) }
    }

    /// Returns the vendor. If none showed at the start it looks again, since an agent may start before
    /// the driver is loaded.
    pub fn vendor(&self) -> GpuVendor {
        match self.vendor {
            GpuVendor::Unknown if !self.names.is_empty() => Host::this().vendor(),
            known => known,
        }
    }

    fn first(mut self, count: usize) -> Self {
        if (1..count).contains(&self.names.len()) {
            tracing::warn!(
                found = self.names.len(),
                offered = count,
                "offering more GPUs than were found"
            );
        }
        if self.names.len() < count {
            self.names = numbered(count);
        }
        self.names.truncate(count);
        self
    }
}

/// What a process sees of its host.
struct Host<'a> {
    /// Holds `dev`, `proc` and `sys`.
    root: &'a Path,
    variable: &'a dyn Fn(&str) -> Option<String>,
}

impl Host<'_> {
    fn this() -> Self {
        Self { root: Path::new("/"), variable: &|name| std::env::var(name).ok() }
    }

    fn find(&self) -> Gpus {
        let vendor = self.vendor();
        let names = self.inherited(vendor).unwrap_or_else(|| numbered(self.devices(vendor)));
        Gpus { vendor, names }
    }

    /// Tells the vendor by the devices, and then by the lists. Slurm may set every vendor's list.
    fn vendor(&self) -> GpuVendor {
        let present: Vec<_> = VENDORS.into_iter().filter(|it| self.devices(*it) > 0).collect();
        let listed: Vec<_> = VENDORS.into_iter().filter(|it| self.has_own_list(*it)).collect();
        match (present.iter().find(|it| listed.contains(it)).or(present.first()), &listed[..]) {
            (Some(vendor), _) => *vendor,
            // CUDA's list alone proves nothing, since AMD's runtime reads it too.
            (None, [only]) if *only != GpuVendor::Nvidia => *only,
            (None, _) => GpuVendor::Unknown,
        }
    }

    /// Whether a variable that bears this vendor's name lists some GPU.
    fn has_own_list(&self, vendor: GpuVendor) -> bool {
        let names: &[&str] = match vendor {
            GpuVendor::Nvidia | GpuVendor::Unknown => &[CUDA],
            GpuVendor::Amd => &["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"],
            GpuVendor::Intel => &["ZE_AFFINITY_MASK"],
        };
        names.iter().filter_map(|name| self.list(name)).any(|list| !list.is_empty())
    }

    /// Returns the GPUs that the environment leaves to this vendor's runtime. `None` means all.
    fn inherited(&self, vendor: GpuVendor) -> Option<Vec<String>> {
        let rocr = || self.list("ROCR_VISIBLE_DEVICES");
        match vendor {
            GpuVendor::Nvidia => self.list(CUDA).or_else(|| self.container_list()),
            GpuVendor::Amd => {
                match (rocr(), self.list("HIP_VISIBLE_DEVICES").or_else(|| self.list(CUDA))) {
                    (Some(rocr), Some(hip)) => Some(select(&rocr, &hip).unwrap_or(rocr)),
                    (rocr, hip) => rocr.or(hip),
                }
            }
            // Level Zero takes an empty mask as none at all.
            GpuVendor::Intel => self
                .list("ZE_AFFINITY_MASK")
                .filter(|list| !list.is_empty())
                .or_else(|| self.list(CUDA))
                .or_else(rocr),
            GpuVendor::Unknown => self.list(CUDA).or_else(rocr).or_else(|| self.container_list()),
        }
    }

    /// Returns the GPUs that NVIDIA's container runtime was asked for, if they have lasting names. Numbers
    /// there are the host's, and mean nothing inside.
    fn container_list(&self) -> Option<Vec<String>> {
        let is_uuid = |name: &String| name.starts_with("GPU-") || name.starts_with("MIG-");
        self.list("NVIDIA_VISIBLE_DEVICES")
            .filter(|list| !list.is_empty() && list.iter().all(is_uuid))
    }

    /// Reads a list of GPUs, less repeats. Schedulers write -1 or NoDevFiles for none, and a runtime
    /// stops reading there.
    fn list(&self, variable: &str) -> Option<Vec<String>> {
        let (text, mut names) = ((self.variable)(variable)?, Vec::new());
        let words = text.split(',').map(str::trim).filter(|word| !word.is_empty());
        for word in words.take_while(|word| !matches!(*word, "-1" | "NoDevFiles")) {
            if !names.iter().any(|name| name == word) {
                names.push(word.to_owned());
            }
        }
        Some(names)
    }

    /// Counts the vendor's GPUs that this process may open.
    fn devices(&self, vendor: GpuVendor) -> usize {
        match vendor {
            GpuVendor::Nvidia => {
                let is_gpu = |name: &&String| {
                    name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok())
                };
                let files = self.entries("dev");
                let usable = files.iter().filter(is_gpu).filter(|name| self.may_open(name)).count();
                let exists = |path| self.root.join(path).exists();
                // Some start-up scripts make more device files than the driver has GPUs.
                match self.entries("proc/driver/nvidia/gpus").len() {
                    0 => usable,
                    // This program makes the files at the first use of a GPU.
                    known if !exists("dev/nvidiactl") && exists("usr/bin/nvidia-modprobe") => known,
                    known => usable.min(known),
                }
            }
            GpuVendor::Amd if self.may_open("kfd") => {
                let nodes = "sys/class/kfd/kfd/topology/nodes";
                let is_usable =
                    |node: &&String| self.is_amd_gpu(&format!("{nodes}/{node}/properties"));
                self.entries(nodes).iter().filter(is_usable).count()
            }
            GpuVendor::Intel => {
                self.entries("dev/dri").iter().filter(|it| self.is_intel_gpu(it)).count()
            }
            GpuVendor::Amd | GpuVendor::Unknown => 0,
        }
    }

    /// Whether a node of AMD's driver is a GPU that we may open. The driver lists processors too.
    fn is_amd_gpu(&self, properties: &str) -> bool {
        let text = fs::read_to_string(self.root.join(properties)).unwrap_or_default();
        let number = |key: &str| {
            text.lines().find_map(|line| line.strip_prefix(key)?.trim().parse::<u32>().ok())
        };
        number("simd_count ").is_some_and(|count| count > 0)
            && number("drm_render_minor ")
                .is_some_and(|it| self.may_open(&format!("dri/renderD{it}")))
    }

    /// Whether a file of `/dev/dri` is that of an Intel card that we may open.
    fn is_intel_gpu(&self, name: &str) -> bool {
        let device = self.root.join("sys/class/drm").join(name).join("device");
        name.starts_with("renderD")
            && fs::read_to_string(device.join("vendor")).is_ok_and(|id| id.trim() == INTEL_PCI_ID)
            && !fs::read_link(&device).is_ok_and(|target| target.ends_with(INTEL_BUILT_IN))
            && self.may_open(&format!("dri/{name}"))
    }

    /// Whether the modes and the cgroup let us open a file of `/dev`. Opening it could take seconds.
    fn may_open(&self, device: &str) -> bool {
        access(&self.root.join("dev").join(device), AccessFlags::R_OK | AccessFlags::W_OK).is_ok()
    }

    /// Lists a directory, which is missing wherever its driver is.
    fn entries(&self, dir: &str) -> Vec<String> {
        let entries = fs::read_dir(self.root.join(dir)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }
}

/// Applies HIP's list, which holds positions or names, to ROCr's. Returns `None` if it does not fit, or
/// only repeats that list, as when a scheduler has put the same numbers in both.
fn select(rocr: &[String], hip: &[String]) -> Option<Vec<String>> {
    let chosen = |item: &String| match item.parse::<usize>() {
        Ok(position) => rocr.get(position).cloned(),
        Err(_) => rocr.contains(item).then(|| item.clone()),
    };
    (hip != rocr).then(|| hip.iter().map(chosen).collect())?
}

fn numbered(count: usize) -> Vec<String> {
    (0..count).map(|number| number.to_string()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NVIDIA: &[(&str, &str)] =
        &[("dev/nvidiactl", ""), ("dev/nvidia-uvm", ""), ("dev/nvidia2", ""), ("dev/nvidia5", "")];
    /// A processor and three GPUs, of which a container has been given two.
    const AMD: &[(&str, &str)] = &[
        ("dev/kfd", ""),
        ("dev/dri/renderD129", ""),
        ("dev/dri/renderD130", ""),
        ("sys/class/kfd/kfd/topology/nodes/0/properties", "simd_count 0\ndrm_render_minor 0\n"),
        ("sys/class/kfd/kfd/topology/nodes/1/properties", "simd_count 440\ndrm_render_minor 128\n"),
        ("sys/class/kfd/kfd/topology/nodes/2/properties", "simd_count 440\ndrm_render_minor 129\n"),
        ("sys/class/kfd/kfd/topology/nodes/3/properties", "simd_count 440\ndrm_render_minor 130\n"),
    ];

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    /// Finds the GPUs under `root`. `variables` holds words such as `CUDA=0,1`.
    fn find(root: &Path, variables: &str) -> Gpus {
        let variable = |name: &str| {
            let start = format!("{}=", name.split('_').next()?);
            variables.split(';').find_map(|word| word.strip_prefix(&start)).map(str::to_owned)
        };
        Host { root, variable: &variable }.find()
    }

    fn shown(gpus: Gpus) -> String {
        format!("{:?} {}", gpus.vendor, gpus.names.join(","))
    }

    #[test]
    fn lists_come_before_devices_and_devices_tell_the_vendor() {
        let both = &[NVIDIA, AMD].concat()[..];
        let stale =
            &[NVIDIA, &[("proc/driver/nvidia/gpus/0000:17:00.0/information", "")]].concat()[..];
        let unused = [
            ("proc/driver/nvidia/gpus/0000:17:00.0/information", ""),
            ("usr/bin/nvidia-modprobe", ""),
        ];
        let unused = &[AMD, &unused].concat()[..];
        for (files, variables, expected) in [
            (&[][..], "", "Unknown "),
            (&[], "CUDA=4, 5,5,GPU-ab", "Unknown 4,5,GPU-ab"),
            (&[], "CUDA=2;ROCR=2", "Unknown 2"),
            (&[], "ROCR=2,3", "Amd 2,3"),
            (&[], "ZE=0.0,0.1", "Intel 0.0,0.1"),
            (NVIDIA, "", "Nvidia 0,1"),
            (stale, "", "Nvidia 0"),
            (unused, "", "Nvidia 0"),
            (NVIDIA, "CUDA=MIG-GPU-ab/1/0,MIG-cd;NVIDIA=GPU-ab", "Nvidia MIG-GPU-ab/1/0,MIG-cd"),
            (NVIDIA, "CUDA=1;ROCR=1;ZE=1", "Nvidia 1"),
            (NVIDIA, "CUDA=", "Nvidia "),
            (NVIDIA, "CUDA=NoDevFiles", "Nvidia "),
            (NVIDIA, "CUDA=1,-1,0", "Nvidia 1"),
            (NVIDIA, "NVIDIA=GPU-ab,MIG-cd,MIG-ef", "Nvidia GPU-ab,MIG-cd,MIG-ef"),
            (NVIDIA, "NVIDIA=2,5", "Nvidia 0,1"),
            (NVIDIA, "NVIDIA=all", "Nvidia 0,1"),
            (AMD, "", "Amd 0,1"),
            (&AMD[1..], "", "Unknown "),
            (AMD, "CUDA=1", "Amd 1"),
            (AMD, "ROCR=2,3;CUDA=2,3", "Amd 2,3"),
            (AMD, "ROCR=1,0;CUDA=1,0", "Amd 1,0"),
            (AMD, "ROCR=GPU-a,GPU-b;CUDA=0,1", "Amd GPU-a,GPU-b"),
            (AMD, "ROCR=4,5,6;HIP=2,0;CUDA=1", "Amd 6,4"),
            (both, "", "Nvidia 0,1"),
            (both, "ROCR=1", "Amd 1"),
        ] {
            assert_eq!(shown(find(tree(files).path(), variables)), expected, "{variables}");
        }
    }

    #[test]
    fn intels_cards_count_and_its_built_in_graphics_do_not() {
        let root = tree(&[
            ("dev/dri/card0", ""),
            ("dev/dri/renderD128", ""),
            ("dev/dri/renderD129", ""),
            ("sys/class/drm/renderD128/0000:00:02.0/vendor", "0x8086\n"),
            ("sys/class/drm/renderD129/device/vendor", "0x8086\n"),
            ("sys/class/drm/card0/device/vendor", "0x8086\n"),
        ]);
        let link = root.path().join("sys/class/drm/renderD128/device");
        std::os::unix::fs::symlink(INTEL_BUILT_IN, link).unwrap();
        assert_eq!(shown(find(root.path(), "ZE=")), "Intel 0");
        assert_eq!(shown(find(root.path(), "CUDA=2,3")), "Intel 2,3");
    }

    #[test]
    fn a_given_count_takes_the_first_names_or_else_numbers() {
        let first = |count| shown(find(tree(NVIDIA).path(), "CUDA=GPU-a,GPU-b").first(count));
        assert_eq!([first(1), first(3)], ["Nvidia GPU-a", "Nvidia 0,1,2"]);
    }
}
