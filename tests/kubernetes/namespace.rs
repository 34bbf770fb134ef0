//! Gives a test a namespace with the `restricted` standard, and a home whose kubeconfig is that of a user
//! who is an admin of the namespace and of nothing else.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::rig::{self, Client, Invocation, Outcome, Sandbox, wait_for, wait_until};

pub const APP: &str = "rig.invalid/app:1";
pub const COORDINATOR: &str = "app.kubernetes.io/component=coordinator";
pub const WORKERS: &str = "app.kubernetes.io/component=worker";

/// The start of a template. Its small request lets the pods of all tests share two small nodes.
const TEMPLATE: &str = "spec:\n  containers:\n  - resources: {requests: {cpu: 10m}}\n";

pub struct Namespace<'a> {
    pub sandbox: &'a Sandbox,
    pub client: Client<'a>,
    pub name: String,
    cluster: PathBuf,
}

impl<'a> Namespace<'a> {
    /// Returns `None` after a skip. The user's settings choose the image that has mpictl.
    pub fn new(sandbox: &'a Sandbox) -> Option<Self> {
        let Some(cluster) = std::env::var_os("MPICTL_TEST_KUBERNETES") else {
            rig::skip("it needs the Kubernetes of scripts/with-kubernetes");
            return None;
        };
        let name = format!("test-{}", fastrand::u32(..));
        let client = sandbox.client().running_with("--on kubernetes");
        let namespace = Self { sandbox, client, name, cluster: cluster.into() };
        let Self { name, cluster, .. } = &namespace;
        namespace.as_admin(&format!(
            "kubectl create namespace {name}
            kubectl label namespace {name} pod-security.kubernetes.io/enforce=restricted
            kubectl -n {name} create serviceaccount user
            kubectl -n {name} create rolebinding user --clusterrole admin --serviceaccount {name}:user
            token=$(kubectl -n {name} create token user)
            mkdir -p ~/.kube ~/.config/mpictl
            sed \"s/token: [^}}]*/token: $token/; s/user: admin}}/user: admin, namespace: {name}}}/\" {cluster:?}/config >~/.kube/config"
        ));
        let template = sandbox.path("pod.yaml");
        let settings = format!(
            "[kubernetes]\nimage = {APP:?}\ninstalled = '/mpictl'\npod-template = {template:?}\n"
        );
        fs::write(sandbox.root().join("home/.config/mpictl/config.toml"), settings).unwrap();
        namespace.extend_template("");
        wait_until("the namespace's own account", || {
            namespace.kubectl("get serviceaccount default").finish().code == 0
        });
        Some(namespace)
    }

    /// Makes the pod template the usual one followed by these lines.
    pub fn extend_template(&self, lines: &str) {
        self.sandbox.write("pod.yaml", format!("{TEMPLATE}{lines}"));
    }

    /// Returns the options of a run that sends mpictl to its pods.
    pub fn sending_binary(&self) -> String {
        format!(
            "--set kubernetes.installed= --set kubernetes.binary={}/images/mpictl",
            self.cluster.display()
        )
    }

    /// Builds a shell command of the user's, with kubectl and mpictl in its PATH.
    pub fn shell(&self, script: &str) -> Invocation<'a> {
        self.with_path("").sh(&format!("set -e; {script}"))
    }

    pub fn kubectl(&self, words: &str) -> Invocation<'a> {
        self.with_path("env kubectl").words(words)
    }

    /// Runs a shell script as the cluster's admin.
    #[track_caller]
    pub fn as_admin(&self, script: &str) -> String {
        self.shell(script).env("KUBECONFIG", self.cluster.join("config")).succeed()
    }

    pub fn pods(&self, labels: &str) -> Vec<Value> {
        let list = self.kubectl("get pods --output json --selector").arg(labels).succeed();
        serde_json::from_str::<Value>(&list).unwrap()["items"].as_array().unwrap().clone()
    }

    /// Waits for a pod with these labels, and returns the first one's name.
    pub fn pod_name(&self, labels: &str) -> String {
        wait_for(labels, || {
            Some(self.pods(labels).first()?["metadata"]["name"].as_str()?.to_owned())
        })
    }

    /// Checks a failed run as [`Client::assert_failed`] does, and that it left nothing in the cluster.
    /// Returns the verdict.
    #[track_caller]
    pub fn assert_failed(&self, outcome: &Outcome, code: i32, reason: &str) -> String {
        let ended = self.client.assert_failed(outcome, code, reason);
        self.assert_nothing_left();
        ended.message().to_owned()
    }

    /// Checks that a run went well and left nothing, and returns its sorted lines.
    #[track_caller]
    pub fn assert_finished(&self, outcome: &Outcome) -> Vec<String> {
        assert_eq!(outcome.code, 0, "{}", outcome.stderr);
        self.assert_nothing_left();
        let mut lines: Vec<_> = outcome.text().lines().map(str::to_owned).collect();
        lines.sort();
        lines
    }

    /// Waits until no object of mpictl's is in the namespace.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        let kinds = "jobs,pods,secrets,serviceaccounts,roles,rolebindings";
        let list = format!(
            "kubectl -n {} get {kinds} --output name --selector app.kubernetes.io/managed-by",
            self.name
        );
        wait_until("the job's objects to go", || self.as_admin(&list).is_empty());
    }

    fn with_path(&self, words: &str) -> Invocation<'a> {
        let bin = rig::binary().parent().unwrap().display().to_string();
        self.sandbox.command(words).env("PATH", format!("{bin}:{}", std::env::var("PATH").unwrap()))
    }
}
