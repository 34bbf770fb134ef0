//! How agents find their GPUs, and which variables ranks get. No GPU is used: each agent runs in a mount
//! namespace with a `/dev` and a `/sys/class` of its own, in which plain files stand for the devices.

use nix::sys::signal::Signal;

use crate::rig::{Cluster, Invocation, Library, Sandbox, assert_mentions, root, wait_until};

/// Replaces the two trees, runs the commands in `$0` to fill them, and then runs the agent.
const WITH_DEVICES: &str = r#"set -e
mkdir -p dev.$$ && mount -t tmpfs tmpfs dev.$$
for kept in null zero urandom; do touch dev.$$/$kept && mount --bind /dev/$kept dev.$$/$kept; done
mkdir dev.$$/shm dev.$$/dri
mount --move dev.$$ /dev
mount -t tmpfs tmpfs /sys/class
eval "$0"
exec "$@""#;

/// A container that has been given the host's third, fifth and sixth GPU.
const NVIDIA: &str = "touch /dev/nvidiactl /dev/nvidia2 /dev/nvidia4 /dev/nvidia5";
/// A processor and four GPUs.
const AMD: &str = r#"touch /dev/kfd
for node in 0 1 2 3 4; do
    dir=/sys/class/kfd/kfd/topology/nodes/$node
    mkdir -p $dir
    printf 'simd_count %d\ndrm_render_minor %d\n' $((node * 100)) $((127 + node)) >$dir/properties
done
touch /dev/dri/renderD128 /dev/dri/renderD129 /dev/dri/renderD130 /dev/dri/renderD131"#;
const INTEL: &str = "for name in renderD128 renderD129; do
    touch /dev/dri/$name
    mkdir -p /sys/class/drm/$name/device
    echo 0x8086 >/sys/class/drm/$name/device/vendor
done";

/// Prints every list of GPUs that is set, each by the first word of its name.
const SHOW: &str = r"echo $(env | sort | sed -En 's/^(CUDA|ROCR|HIP|GPU|ZE)_(VISIBLE_DEVICES|DEVICE_ORDINAL|AFFINITY_MASK)/\1/p')";

/// Returns what [`SHOW`] prints for one of NVIDIA's GPUs.
fn named(gpu: impl std::fmt::Display) -> String {
    format!("CUDA={gpu} ROCR={gpu}")
}

/// Builds the command for an agent that sees these devices.
fn agent<'a>(
    sandbox: &'a Sandbox,
    cluster: &Cluster<'a>,
    name: &str,
    devices: &str,
) -> Invocation<'a> {
    let agent = cluster.agent(&sandbox.client(), name, &cluster.token("")).arg("--name").arg(name);
    agent.under(&["unshare", "--mount", "sh", "-c", WITH_DEVICES, devices])
}

/// Returns what the ranks of a job on this node see. The submitter has a list of its own.
fn seen(cluster: &Cluster, node: &str, options: &str) -> Vec<String> {
    let run = cluster.admin().run(&format!("--hosts {node}:4 {options}"));
    run.env("CUDA_VISIBLE_DEVICES", "9").sh(SHOW).finish().sorted_lines()
}

#[test]
fn agents_find_each_vendors_gpus_and_ranks_get_that_vendors_variables() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    for (name, devices) in [("amd", AMD), ("bare", ""), ("intel", INTEL), ("nvidia", NVIDIA)] {
        let agent = agent(&sandbox, &cluster, name, devices).words("--gpus auto");
        cluster.adopt(name, agent.start_resident());
    }
    let nodes = cluster.admin().json("nodes");
    let counts: Vec<_> =
        nodes.as_array().unwrap().iter().map(|node| node["gpus"].clone()).collect();
    assert_eq!(counts, [4, 0, 2, 3]);

    let amd = |own, numbers| format!("CUDA={numbers} GPU={numbers} HIP={numbers} ROCR={own}");
    assert_eq!(seen(&cluster, "amd", "-n 2 --gpus-per-rank 1"), [amd("0", "0"), amd("1", "0")]);
    assert_eq!(
        seen(&cluster, "amd", "-n 2 --gpus-per-rank 2"),
        [amd("0,1", "0,1"), amd("2,3", "0,1")]
    );
    assert_eq!(seen(&cluster, "amd", "-n 1"), [amd("", "")]);
    assert_eq!(seen(&cluster, "nvidia", "-n 3 --gpus-per-rank 1"), [0, 1, 2].map(named));
    assert_eq!(
        seen(&cluster, "intel", "-n 2 --gpus-per-rank 1"),
        ["CUDA=0 ROCR=0 ZE=0", "CUDA=1 ROCR=1 ZE=1"]
    );
    assert_eq!(seen(&cluster, "bare", "-n 1"), ["CUDA=9"]);
    sandbox.client().mpictl("agent --gpus all").finish().assert_refused(&["auto", "4096"]);
}

#[test]
fn inherited_names_are_kept_and_a_given_count_gets_the_vendors_variables_too() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    for (name, devices, gpus, variable, list) in [
        ("mig", NVIDIA, "auto", "CUDA_VISIBLE_DEVICES", "MIG-1f,MIG-GPU-2e/1/0"),
        ("pod", NVIDIA, "2", "NVIDIA_VISIBLE_DEVICES", "GPU-3d,GPU-4c"),
        ("amd", AMD, "2", "ROCR_VISIBLE_DEVICES", "GPU-5b,3"),
    ] {
        let agent = agent(&sandbox, &cluster, name, devices).arg("--gpus").arg(gpus);
        cluster.adopt(name, agent.env(variable, list).start_resident());
    }
    let each = "-n 2 --gpus-per-rank 1";
    assert_eq!(seen(&cluster, "mig", each), ["MIG-1f", "MIG-GPU-2e/1/0"].map(named));
    assert_eq!(seen(&cluster, "pod", each), ["GPU-3d", "GPU-4c"].map(named));
    assert_eq!(
        seen(&cluster, "amd", each),
        ["CUDA=0 GPU=0 HIP=0 ROCR=3", "CUDA=0 GPU=0 HIP=0 ROCR=GPU-5b"]
    );
    assert_eq!(
        seen(&cluster, "amd", &format!("{each} --torch")),
        ["CUDA=0,1 GPU=0,1 HIP=0,1 ROCR=GPU-5b,3"; 2]
    );
}

#[test]
fn spawned_worlds_book_gpus_and_give_them_back_across_a_restart_of_the_agent() {
    let Some(program) = Library::Mpich5.program("dynamic") else { return };
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    let (token, admin) = (cluster.token(""), cluster.admin());
    let agent = |cluster: &Cluster| {
        cluster.agent(&sandbox.client(), "n1", &token).words("--name n1 --gpus 3").start_resident()
    };
    let first_agent = agent(&cluster);
    let free_gpus = || admin.json("nodes")[0]["free_gpus"].clone();
    wait_until("the node to join", || free_gpus() == 3);

    let record = "echo $CUDA_VISIBLE_DEVICES >gpus.$MPICTL_WORLD.$MPICTL_RANK";
    sandbox.write("script", format!("#!/bin/sh\n{record}; exec '{}' \"$@\"", program.display()));
    sandbox.command("install script rank").succeed();
    let steps = "program=./rank hold=end spawn=1 wait=go program=./rank spawn=1 spawn=4 \
                 wait=again program=./rank spawn=2";
    let mut run = admin.run("--gpus-per-rank 1 ./rank").words(steps).start();
    run.wait_for_output("waiting", 1);
    assert_eq!(free_gpus(), 1);

    first_agent.signal(Signal::SIGKILL);
    first_agent.finish();
    let second_agent = agent(&cluster);
    cluster.adopt("n1", second_agent);
    sandbox.write("go", "");
    run.wait_for_output("waiting", 2);
    sandbox.write("end", "");
    wait_until("the spawned worlds to end", || free_gpus() == 2);
    sandbox.write("again", "");
    let outcome = run.finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    assert_mentions(&outcome.text(), &["1 parents, 2 together", "1 parents, 3 together"]);
    assert_mentions(&outcome.stderr, &["MPI_Comm_spawn failed: it needs 4 GPUs"]);
    let dealt =
        ["0.0", "1.0", "2.0", "3.0", "3.1"].map(|rank| sandbox.read(&format!("gpus.{rank}")));
    assert_eq!(dealt.concat(), "0\n1\n2\n1\n2\n");
}
