//! Jobs that cannot start, and what they tell the user.

use nix::sys::signal::Signal;

use crate::namespace::Namespace;
use crate::rig::{Sandbox, assert_mentions, wait_until};

#[test]
fn a_pending_pod_says_why() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let mount = "    volumeMounts: [{name: data, mountPath: /data}]\n  volumes: [{name: data, configMap: {name: absent}}]\n";
    for (template, options, cause) in [
        ("", "-n 3 --distinct-hosts", "2 of 3 pods ready; 0/2 nodes are available"),
        (mount, "", "configmap \"absent\" not found"),
    ] {
        namespace.extend_template(template);
        let run = namespace.client.run(options).arg("/app/pi").start();
        wait_until(cause, || run.stderr().contains(cause));
        run.signal(Signal::SIGINT);
        namespace.assert_failed(&run.finish(), 130, "killed");
    }
}

#[test]
fn a_failed_pull_is_named() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let outcome = namespace.client.run("--set kubernetes.image=rig.invalid/absent:1 true").finish();
    let verdict = namespace.assert_failed(&outcome, 125, "internal");
    assert_mentions(
        &verdict,
        &["image rig.invalid/absent:1 cannot be pulled", "lookup rig.invalid", "kubernetes.image"],
    );
}

#[test]
fn an_image_that_cannot_start_mpictl_is_named() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    // This program needs Open MPI, which the image lacks.
    let Some(program) = crate::rig::Library::SystemOpenMpi.program("mpi") else { return };
    for (image, cause) in [("pause", "the image needs `sh`"), ("busybox", "lacks a library")] {
        let run = namespace.client.run(&format!(
            "--set kubernetes.installed= --set kubernetes.image=rig.invalid/{image}:1"
        ));
        let outcome =
            run.arg(format!("--set=kubernetes.binary={}", program.display())).arg("true").finish();
        assert_mentions(&namespace.assert_failed(&outcome, 125, "internal"), &[cause]);
    }
}

#[test]
fn a_quota_refuses_a_job_unless_that_may_wait() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let name = &namespace.name;
    namespace.as_admin(&format!(
        "kubectl -n {name} create quota small --hard pods=2,limits.memory=8Gi
        kubectl -n {name} wait quota/small --for 'jsonpath={{.status.hard.pods}}=2' --timeout 90s"
    ));
    for (options, amount) in [("--mem-per-rank 9G", "limits.memory=8Gi"), ("-n 2", "pods=2")] {
        let outcome = namespace.client.run(options).arg("/app/pi").finish();
        let verdict = namespace.assert_failed(&outcome, 125, "unschedulable");
        assert_mentions(&verdict, &["exceeded quota: small", amount, "--queue-timeout"]);
    }
    namespace.as_admin(&format!(
        "kubectl -n {name} wait quota/small --for 'jsonpath={{.status.used.pods}}=0' --timeout 90s"
    ));
    let elastic = namespace.client.run("--nodes 1:3").sh("echo $MPICTL_SIZE").finish();
    assert_eq!(namespace.assert_finished(&elastic), ["1"]);
    let run = namespace.client.run("-n 2 --queue-timeout 10m").sh("echo $MPICTL_SIZE").start();
    wait_until("the wait to be shown", || {
        run.stderr().contains("1 of 2 pods ready; cannot create pods")
    });
    namespace.as_admin(&format!("kubectl -n {name} delete quota small"));
    assert_eq!(namespace.assert_finished(&run.finish()), ["2", "2"]);
}

#[test]
fn a_missing_permission_is_named_and_an_editor_can_use_the_documented_account() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    let name = &namespace.name;
    let give_role = |role: &str, (verb, answer): (&str, &str)| {
        namespace.as_admin(&format!(
            "kubectl -n {name} delete rolebinding user
            kubectl -n {name} create rolebinding user --clusterrole {role} --serviceaccount {name}:user"
        ));
        let may = || namespace.kubectl("auth can-i").words(verb).finish().text();
        wait_until("the role to take effect", || may().starts_with(answer));
    };
    give_role("view", ("create pods", "no"));
    let outcome = namespace.client.run("true").finish();
    assert_mentions(
        &namespace.assert_failed(&outcome, 125, "internal"),
        &["cannot create resource \"pods\"", "ask an admin"],
    );

    give_role("edit", ("create pods", "yes"));
    let outcome = namespace.client.run("true").finish();
    assert_mentions(
        &namespace.assert_failed(&outcome, 125, "internal"),
        &["\"roles\"", "kubernetes.service-account"],
    );
    let outcome = namespace.client.run("--set kubernetes.service-account=default true").finish();
    assert_mentions(
        &namespace.assert_failed(&outcome, 125, "internal"),
        &[":default\" cannot", "\"pods\""],
    );

    let account = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/kubernetes/account.yaml");
    namespace.as_admin(&format!("kubectl -n {name} apply --filename '{account}'"));
    let run = namespace.client.run("--set kubernetes.service-account=mpictl").sh("echo ran");
    assert_eq!(namespace.assert_finished(&run.finish()), ["ran"]);
}

#[test]
fn a_template_that_the_server_rejects_creates_nothing() {
    let sandbox = Sandbox::new();
    let Some(namespace) = Namespace::new(&sandbox) else { return };
    for (lines, cause) in
        [("  tolerashuns: []\n", "tolerashuns"), ("  hostPID: true\n", "violates PodSecurity")]
    {
        namespace.extend_template(lines);
        let outcome = namespace.client.run("true").finish();
        assert_mentions(
            &namespace.assert_failed(&outcome, 125, "internal"),
            &[cause, "kubernetes.pod-template"],
        );
    }
}

#[test]
fn what_kubernetes_cannot_do_is_refused_before_it_is_asked() {
    let sandbox = Sandbox::new();
    let run =
        |words| sandbox.client().mpictl("run --on kubernetes").words(words).arg("true").finish();
    assert_mentions(run("").refusal(2), &["kubernetes.image=IMAGE", "kubernetes.workers"]);
    assert_mentions(run("--set kubernetes.workers=1 --detach").refusal(2), &["leave out --detach"]);
    for (words, cause) in [
        ("", "there is no kubeconfig"),
        ("--constraint zone~z.", "by a pattern"),
        ("--spread cpu_model", "does not report cpu_model"),
        ("--require-limits", "leave out --require-limits"),
        ("--set kubernetes.namespace=../x", "lower-case"),
        ("--set kubernetes.pod-template=absent.yaml", "absent.yaml: cannot be read"),
    ] {
        let outcome = sandbox
            .client()
            .mpictl("run --on kubernetes --set kubernetes.image=a")
            .words(words)
            .arg("true")
            .finish();
        assert_mentions(outcome.refusal(2), &[cause]);
    }

    let closed = crate::rig::Cluster::free_address();
    let config = format!(
        "clusters: [{{name: a, cluster: {{server: 'http://{closed}'}}}}]\n\
         contexts: [{{name: a, context: {{cluster: a}}}}]\ncurrent-context: a\n"
    );
    sandbox.write("config", config);
    let run = sandbox
        .client()
        .mpictl("run --on kubernetes --set kubernetes.image=a true")
        .env("KUBECONFIG", "config");
    assert_mentions(run.finish().refusal(125), &[&closed.to_string(), "refused"]);
}
