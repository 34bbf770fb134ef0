//! Attached jobs that go well: MPI across pods, streams, files, signals, spawn and placement.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::namespace::{Namespace, WORKERS};
use crate::rig::{self, Library, Sandbox, assert_mentions};

/// Puts a test program in the working directory, from where `./app` is shipped.
fn ship(sandbox: &Sandbox, library: Library, program: &str) -> Option<()> {
    fs::copy(library.program(program)?, sandbox.path("app")).map(drop).ok()
}

#[test]
fn open_mpi_reduces_across_two_nodes_in_pods_that_are_sent_the_binary() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let Some(()) = ship(&sandbox, Library::SystemOpenMpi, "mpi") else { return };
    let run = namespace.client.run("-n 4 --ppn 2 --mem-per-rank 1G --distinct-hosts");
    let outcome = run.words(&namespace.sending_binary()).words("./app allreduce").finish();
    assert_eq!(namespace.pods("app.kubernetes.io/managed-by"), [] as [serde_json::Value; 0]);
    let lines = namespace.assert_finished(&outcome);
    let job = outcome.ended().0["application_id"].as_str().unwrap().to_owned();
    let line = |rank: usize| {
        let (first, pod) = (rank / 2 * 2, rank / 2 + 1);
        format!("rank {rank} of 4: sum 10, node of 2 from rank {first}, on {job}-{pod}")
    };
    assert_eq!(lines, [0, 1, 2, 3].map(line));
}

#[test]
fn a_spawn_adds_pods() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let Some(()) = ship(&sandbox, Library::SystemOpenMpi, "dynamic") else { return };
    let outcome = namespace.client.run("-n 1 ./app program=./app spawn=2").finish();
    let lines = namespace.assert_finished(&outcome).join("\n");
    assert_mentions(
        &lines,
        &["1 parents, 3 together", "child 1 of 2, 3 together", "-3 in mpictl-10001-"],
    );
}

#[test]
fn input_files_results_and_the_exit_code_are_carried_with_only_busybox_in_the_image() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let (input, run) = (rig::noise(3 << 20), |words| {
        let run = namespace.client.run("--set kubernetes.image=rig.invalid/busybox:1");
        run.words(&namespace.sending_binary()).words(words)
    });
    sandbox.write("given", "a shipped file\n");
    let copy = run("--file given --stage-out copy=copied")
        .sh("head -c 99 given >$MPICTL_PATH_copy/text; head -c 9999999");
    let outcome = copy.input(&input).finish();
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    assert!(outcome.stdout == input);
    assert_eq!(sandbox.read("copied/text"), "a shipped file\n");
    namespace.assert_failed(&run("").sh("exit 7").finish(), 7, "rank_exit");
}

#[test]
fn ranks_get_the_images_paths_the_submitters_variables_and_signals() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    namespace.extend_template(
        "    env: [{name: FROM_TEMPLATE, value: 'yes'}, {name: CHOSEN, value: template}]\n    \
         volumeMounts: [{name: data, mountPath: /data}]\n  volumes: [{name: data, emptyDir: {}}]\n",
    );
    let rank = "trap 'echo usr1' USR1; ls /data /var/run/secrets 2>&-
        echo $(id -u) $PATH $FROM_IMAGE $FROM_TEMPLATE $CHOSEN $MINE $MPICTL_POD_UID; while :; do sleep 0.1; done";
    let mut run =
        namespace.client.run("-n 2 --env CHOSEN=user").env("MINE", "mine").sh(rank).start();
    run.wait_for_output("10001 /app:/usr/bin:/bin yes yes user mine\n", 2);
    assert_eq!(
        run.stdout().lines().filter(|line| line.ends_with(':')).collect::<Vec<_>>(),
        ["/data:"; 2]
    );
    let objects = namespace.kubectl("get jobs,pods --output json").succeed();
    assert!(
        !objects.contains("mpictl1:")
            && !objects.contains("PRIVATE KEY")
            && !objects.contains("mine")
    );
    run.signal(Signal::SIGUSR1);
    run.wait_for_output("usr1\n", 2);
    run.signal(Signal::SIGINT);
    namespace.assert_failed(&run.finish(), 130, "killed");
}

#[test]
fn options_become_requests_and_node_selection() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    // A device plugin would report these.
    let gpus = json!({ "status": { "capacity": { "example.org/gpu": "4" } } });
    namespace.as_admin(&format!(
        "kubectl patch node node2 --subresource status --type merge --patch '{gpus}'"
    ));
    let options = "-n 2 --ppn 2 --cpus-per-rank 3 --mem-per-rank 100M --gpus-per-rank 1 \
        --set kubernetes.gpu-resource=example.org/gpu --constraint level>=2;zone=z2,z3;host!=node9";
    let mut run = namespace
        .client
        .run(options)
        .sh(&format!("echo GPU $CUDA_VISIBLE_DEVICES; {}", rig::HOLD))
        .start();
    run.wait_for_output("ready", 2);
    assert_mentions(&run.stdout(), &["GPU 0\n", "GPU 1\n"]);
    let [pod] = &namespace.pods(WORKERS)[..] else { panic!("not one pod") };
    assert_eq!(pod["spec"]["nodeName"], "node2");
    let limits = json!({ "cpu": "6", "memory": "456Mi", "example.org/gpu": "2" });
    assert_eq!(pod["spec"]["containers"][0]["resources"]["limits"], limits);
    run.signal(Signal::SIGTERM);
    namespace.assert_failed(&run.finish(), 143, "killed");

    for (arrangement, expected) in [("--spread zone", &[2, 2][..]), ("--pack zone", &[4])] {
        let mut run = namespace.client.run("-n 4").words(arrangement).sh(rig::HOLD).start();
        run.wait_for_output("ready", 4);
        let pods = namespace.pods(WORKERS);
        let on = |node| pods.iter().filter(|pod| pod["spec"]["nodeName"] == node).count();
        let counts: Vec<_> =
            ["node1", "node2"].map(on).into_iter().filter(|count| *count > 0).collect();
        assert_eq!(counts, expected);
        run.signal(Signal::SIGTERM);
        namespace.assert_failed(&run.finish(), 143, "killed");
    }
}

#[test]
fn a_dry_run_prints_manifests_that_the_server_accepts_and_creates_nothing() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    sandbox.write("pod.yaml", "metadata: {labels: {kueue.x-k8s.io/queue-name: 'no'}}");
    let run = namespace.client.mpictl("run --on kubernetes --dry-run --set kubernetes.installed=");
    let manifests = run.words("-n 8 --ppn 2 --mem-per-rank 1G true").succeed();
    assert_mentions(&manifests, &["creates 4 pods of 2 CPUs and 2.3 GiB", "kubernetes.io/arch"]);
    let checked = namespace
        .kubectl("create --dry-run=client --output json --filename -")
        .input(&manifests)
        .succeed();
    let objects: Vec<serde_json::Value> =
        serde_json::Deserializer::from_str(&checked).into_iter().flatten().collect();
    let kinds: Vec<_> = objects.iter().map(|object| object["kind"].as_str().unwrap()).collect();
    assert_eq!(kinds, ["Job", "ServiceAccount", "Role", "RoleBinding", "Pod"]);
    assert_eq!(objects[4]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"], "no");
    assert_eq!(
        objects[4]["spec"]["containers"][0]["resources"]["requests"],
        json!({ "cpu": "2", "memory": "2304Mi" })
    );
    namespace
        .kubectl("create --dry-run=server --filename -")
        .input(objects[4].to_string())
        .succeed();
    namespace.assert_nothing_left();
}
