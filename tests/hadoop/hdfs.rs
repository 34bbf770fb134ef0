//! Tests inputs and results in HDFS, and runs the contract of `Storage` on it.

#[path = "../../storage/tests/contract/suite.rs"]
mod contract;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use mpictl_storage::{Storages, Uri};
use nix::sys::signal::{Signal, kill};

use crate::rig::{
    Client, Cluster, HalfCommit, Invocation, Sandbox, Testbed, assert_mentions, noise, programs,
    skip,
};

/// Gives each test of the contract a directory of its own in HDFS.
fn fixture() -> Option<contract::Fixture> {
    let root = format!("hdfs://{}", Hdfs::new()?.dir);
    Some(contract::Fixture::new(root.parse().unwrap(), ()))
}

/// Holds a sandbox, and a directory of its own in HDFS that does not exist yet.
struct Hdfs {
    sandbox: Sandbox,
    home: PathBuf,
    dir: String,
}

impl Hdfs {
    fn new() -> Option<Self> {
        let home = std::env::var_os("HADOOP_HOME").map(PathBuf::from);
        let Some(home) = home.filter(|home| home.join("cluster.log").exists()) else {
            skip("it runs under scripts/with-hadoop");
            return None;
        };
        Some(Self { sandbox: Sandbox::new(), home, dir: format!("/t{}", fastrand::u64(..)) })
    }

    /// Prepares `mpictl run` with Hadoop's settings. In `words`, `@` stands for the test's directory.
    fn run<'a>(&self, client: &Client<'a>, words: &str) -> Invocation<'a> {
        self.with_hadoop_env(client.run(&words.replace('@', &self.dir)))
    }

    /// Passes this process's Hadoop and Kerberos variables on to a command.
    fn with_hadoop_env<'a>(&self, command: Invocation<'a>) -> Invocation<'a> {
        let names = ["HADOOP_CONF_DIR", "HADOOP_OPTS", "KRB5_CONFIG", "KRB5CCNAME"].into_iter();
        let set = names.filter_map(|name| Some((name, std::env::var_os(name)?)));
        set.fold(command, |command, (name, value)| command.env(name, value))
    }

    /// Runs `hadoop fs`, Hadoop's own client, and returns its output. Each call takes seconds.
    #[track_caller]
    fn hadoop_fs(&self, words: &str) -> String {
        let hadoop = self.sandbox.command("").arg(self.home.join("bin/hadoop")).arg("fs");
        let outcome = self.with_hadoop_env(hadoop.words(&words.replace('@', &self.dir))).finish();
        assert_eq!(outcome.code, 0, "{}", outcome.stderr);
        outcome.text()
    }

    /// Lists all that the test's directory holds, with hidden names.
    #[track_caller]
    fn listing(&self) -> String {
        let run = self.run(&self.sandbox.client(), "--stage-in ALL=hdfs://@");
        run.sh("cd {ALL}; echo $(find . -mindepth 1 -printf '%P\n' | sort)").succeed()
    }

    /// Starts a job, and holds it when the result `0` has its name and `1` does not.
    fn half_commit(&self, bed: &Testbed, options: &str) -> HalfCommit {
        let run = self.run(&bed.user(), &format!("{options} --stage-out OUT=hdfs://@/{{rank}}"));
        let first: Uri = format!("hdfs://{}/0", self.dir).parse().unwrap();
        let storages = Storages::new(Duration::from_secs(30));
        HalfCommit::start(bed, run, || storages.of(&first).stat(&first).is_ok())
    }

    /// Returns `hdfs://` with the NameNode, or with the name service if the rig has two NameNodes.
    fn default_fs(&self) -> String {
        let xml = fs::read_to_string(self.home.join("etc/hadoop/core-site.xml")).unwrap();
        let value =
            xml.split_once("<name>fs.defaultFS<").unwrap().1.split_once("<value>").unwrap().1;
        value.split_once('<').unwrap().0.to_owned()
    }
}

#[test]
fn a_word_count_is_shipped_reads_split_input_and_writes_its_result_back() {
    let (Some(hdfs), Some(program)) = (Hdfs::new(), programs::wordcount()) else { return };
    let sandbox = &hdfs.sandbox;
    let Some(cluster) = Cluster::with_isolated_agents(sandbox, 3) else { return };
    fs::copy(program, sandbox.path("wordcount")).unwrap();
    fs::create_dir_all(sandbox.path("books/_temporary")).unwrap();
    for part in 1..=8 {
        sandbox
            .write(&format!("books/part-{part}"), format!("all only{part}\n").repeat(part * 1000));
    }
    ["_SUCCESS", ".hidden", "_temporary/part-9"]
        .iter()
        .for_each(|name| sandbox.write(&format!("books/{name}"), "skipped\n"));
    hdfs.hadoop_fs("-put books @");

    let admin = cluster.admin();
    let job = "--nodes 3 -n 6 --file wordcount --stage-split IN=hdfs://@ --stage-join IN \
               --stage-out OUT=hdfs://@-counts/RUN ./wordcount {IN} {OUT}/words";
    let outcome = hdfs.run(&admin, &job.replace("RUN", "attached")).finish();
    assert_eq!(outcome.success(), "6 ranks found 9 different words\n");
    assert_eq!(outcome.ended().0["nodes"].as_array().unwrap().len(), 3);
    let detached =
        admin.mpictl("run --detach").words(&job.replace("RUN", "detached").replace('@', &hdfs.dir));
    admin.mpictl("wait").arg(hdfs.with_hadoop_env(detached).succeed().trim()).succeed();

    let counts: String = (1..=8).map(|part| format!("only{part}\t{part}000\n")).collect();
    assert_eq!(hdfs.hadoop_fs("-cat @-counts/*/words"), format!("all\t36000\n{counts}").repeat(2));
    sandbox.assert_nothing_left();
}

#[test]
fn every_kind_of_uri_reaches_the_same_files() {
    let Some(hdfs) = Hdfs::new() else { return };
    let (sandbox, service) = (&hdfs.sandbox, hdfs.default_fs());
    let client = sandbox.client().running_with("--local-agents 2");
    // This is more than is read from a DataNode at once.
    sandbox.write("noise", noise(9 << 20));
    let write = "cd {OWN}; tar cf e.tar -C /usr/bin echo; mkdir -p 'a b/empty'; : > 'a b/%20'
        [ $MPICTL_RANK = 0 ] || cp $OLDPWD/noise .";
    hdfs.run(&client, &format!("--stage-out OWN={service}@/rank-{{rank}}")).sh(write).succeed();

    // Sites keep a mount table in a file of its own. This one has no fallback.
    let conf = sandbox.path("conf");
    sandbox.command("cp -r").arg(hdfs.home.join("etc/hadoop")).arg(&conf).succeed();
    let set = |key: &str, value: &str| {
        format!("<property><name>{key}</name><value>{value}</value></property>")
    };
    let table = set("fs.viewfs.mounttable.all.link./data", &format!("{service}{}", hdfs.dir));
    let table = table + &set("fs.defaultFS", "viewfs://all");
    sandbox.write("conf/mounts.xml", format!("<configuration>{table}</configuration>"));
    let include =
        "<include xmlns='http://www.w3.org/2001/XInclude' href='mounts.xml'/></configuration>";
    sandbox.write(
        "conf/core-site.xml",
        sandbox.read("conf/core-site.xml").replace("</configuration>", include),
    );
    let options = "--archive viewfs://all/data/rank-0/e.tar --file hdfs:///data/rank-1#in \
                   --stage-out OUT=viewfs:///data/seen";
    let read = format!(
        "cmp in/noise {} && cd in && ../echo 'a b'/* > {{OUT}}/$MPICTL_RANK; cat {{OUT}}/*",
        sandbox.path("noise").display()
    );
    let run = hdfs.run(&client, options).env("HADOOP_CONF_DIR", &conf);
    assert_eq!(run.sh(&read).succeed(), "a b/%20 a b/empty\n".repeat(2));
    assert!(hdfs.listing().ends_with(" rank-1/noise seen seen/0 seen/1\n"));

    let run =
        hdfs.run(&client, "--stage-in IN=viewfs://all/other true").env("HADOOP_CONF_DIR", &conf);
    assert_mentions(
        client.assert_failed(&run.finish(), 125, "staging").message(),
        &["/other", "mounted"],
    );
}

#[test]
fn what_cannot_be_read_or_written_is_refused_before_the_job_starts() {
    let Some(hdfs) = Hdfs::new() else { return };
    let client = hdfs.sandbox.client();
    hdfs.run(&client, "--stage-out OUT=hdfs://@/there true").succeed();
    let down = format!("--stage-in IN=hdfs://{}/a", Cluster::free_address());
    for (options, user, mentions) in [
        ("--stage-split IN=hdfs://@/absent", None, ["/absent", "does not exist"]),
        ("--stage-out OUT=hdfs://@/there", None, ["/there", "already exists"]),
        ("--stage-out OUT=hdfs://@/new/out", Some("stranger"), ["/new/out", "user=stranger"]),
        (&down, None, ["/a", "HDFS is up"]),
    ] {
        let run = hdfs.run(&client, options).words("echo started");
        let outcome = user.iter().fold(run, |run, user| run.env("HADOOP_USER_NAME", user)).finish();
        assert_mentions(client.assert_failed(&outcome, 125, "staging").message(), &mentions);
        assert_eq!(outcome.text(), "");
    }
    assert_eq!(hdfs.listing(), "there\n");
}

#[test]
fn a_failed_upload_leaves_nothing_in_hdfs_and_the_results_on_the_nodes() {
    let Some(hdfs) = Hdfs::new() else { return };
    let run = hdfs.run(&hdfs.sandbox.client(), "--local-agents 2 --stage-out OUT=hdfs://@/out");
    let ended = run.sh("echo $MPICTL_RANK | tee {OUT}/same > {OUT}/$MPICTL_RANK").finish().ended();
    ended.assert_is(125, "staging");
    assert_mentions(ended.message(), &["/out/same", "more than one node", "still in"]);
    assert_eq!(hdfs.listing(), "\n");
    let kept = hdfs.sandbox.command("").sh("cat ../tmp/mpictl-results-*/OUT/same").succeed();
    assert_eq!(kept, "0\n1\n");
}

#[test]
fn a_surviving_node_undoes_a_commit_and_the_next_attempt_starts_clean() {
    let Some(hdfs) = Hdfs::new() else { return };
    let bed = Testbed::on_loopback(&hdfs.sandbox, 2, "");
    // With its client and the node that has committed gone, only the other node can undo.
    let (held, job) = (hdfs.half_commit(&bed, ""), bed.user().running_job());
    held.run.signal(Signal::SIGKILL);
    kill(held.shepherds[0], Signal::SIGKILL).unwrap();
    HalfCommit::wait_until_stopping(&bed);
    assert_eq!(held.resume().code, 137);
    bed.user().wait_for_state(&job, "ERROR_FINISHED");
    assert_eq!(hdfs.listing(), "\n");

    // With both nodes gone, only the next attempt can.
    let held = hdfs.half_commit(&bed, "--restarts 1 --restart-on any");
    held.shepherds.iter().for_each(|pid| kill(*pid, Signal::SIGKILL).unwrap());
    assert_eq!(held.run.finish().code, 0);
    assert_eq!(hdfs.listing(), "0 0/2 1 1/2\n");
}

#[test]
fn a_commit_that_is_interrupted_or_loses_every_node_leaves_nothing() {
    let Some(hdfs) = Hdfs::new() else { return };
    let bed = Testbed::on_loopback(&hdfs.sandbox, 2, "");
    let held = hdfs.half_commit(&bed, "");
    assert_eq!((held.kill(&bed).code, hdfs.listing().as_str()), (143, "\n"));

    let held = hdfs.half_commit(&bed, "");
    held.shepherds.iter().for_each(|pid| kill(*pid, Signal::SIGKILL).unwrap());
    assert_eq!((held.run.finish().code, hdfs.listing().as_str()), (125, "\n"));
}

#[test]
fn a_node_takes_its_settings_from_the_job_unless_it_is_in_a_container() {
    let Some(hdfs) = Hdfs::new() else { return };
    let client = hdfs.sandbox.client().running_with("--local-agents 1");
    hdfs.run(&client, "--stage-out OUT=hdfs://@").sh("echo found > {OUT}/f").succeed();
    let job = || {
        let run = hdfs.run(&client, "--env HADOOP_CONF_DIR=/wrong --stage-in IN=hdfs://@/f");
        run.sh("echo $(cat {IN}) $HADOOP_CONF_DIR")
    };
    let ended = client.assert_failed(&job().finish(), 125, "staging");
    assert_mentions(ended.message(), &["node n1", &hdfs.dir, "/wrong"]);
    assert_eq!(ended.0["nodes"][0]["state"], "ERROR_FINISHED");
    assert_eq!(job().env("CONTAINER_ID", "container_1_0001_01_000002").succeed(), "found /wrong\n");
}

#[test]
fn results_and_checkpoints_follow_the_submitters_umask_mode() {
    let Some(hdfs) = Hdfs::new() else { return };
    let (sandbox, conf) = (&hdfs.sandbox, hdfs.sandbox.path("conf"));
    sandbox.command("cp -r").arg(hdfs.home.join("etc/hadoop")).arg(&conf).succeed();
    let umask = "<property><name>fs.permissions.umask-mode</name><value>007</value></property></configuration>";
    sandbox.write(
        "conf/hdfs-site.xml",
        sandbox.read("conf/hdfs-site.xml").replace("</configuration>", umask),
    );
    let run =
        hdfs.run(&sandbox.client(), "--stage-out OUT=hdfs://@/out --checkpoint-dir hdfs://@/saved");
    // The node has the site's settings, as a container has.
    let run = run.arg("--env").arg(format!("HADOOP_CONF_DIR={}/etc/hadoop", hdfs.home.display()));
    let script = "umask 022; cd {OUT}; mkdir d; touch d/f private $MPICTL_CHECKPOINT_DIR/f; chmod 600 private";
    run.env("HADOOP_CONF_DIR", &conf).sh(script).succeed();
    let modes =
        hdfs.hadoop_fs("-stat %a @ @/out @/out/d @/out/d/f @/out/private @/saved @/saved/f");
    assert_eq!(
        modes.split_whitespace().collect::<Vec<_>>(),
        ["770", "770", "770", "660", "600", "770", "660"]
    );
}

#[test]
fn a_failed_job_leaves_a_partial_result_from_a_pattern_of_cut_inputs() {
    let Some(hdfs) = Hdfs::new() else { return };
    let client = hdfs.sandbox.client().running_with("--local-agents 2");
    hdfs.run(&client, "-n 1 --stage-out OUT=hdfs://@/in")
        .sh("seq 4 > {OUT}/a.txt; echo no > {OUT}/b")
        .succeed();
    let options = "--stage-split IN=hdfs://@/*/*.txt --stage-cut IN --stage-join IN \
                   --stage-out OUT=hdfs://@/out --stage-out-on always";
    let script = "cp {IN} {OUT}/$MPICTL_RANK; touch $MPICTL_RANK; until [ -e 0 -a -e 1 ]; do sleep 0.05; done; exit 3";
    assert_eq!(hdfs.run(&client, options).sh(script).finish().code, 3);
    assert_eq!(hdfs.listing(), "in in/a.txt in/b out out/0 out/1 out/_PARTIAL\n");
    assert_eq!(hdfs.hadoop_fs("-cat @/out/1"), "3\n4\n");
}
