//! Inputs and results in S3, and the credentials for them.

use std::env::var;
use std::fs;
use std::time::Duration;

use mpictl_storage::{Storages, Uri};
use nix::sys::signal::{Signal, kill};

use crate::bucket::{Bucket, VARIABLES};
use crate::proxy::{Outage, Proxy};
use crate::rig::{Cluster, GATE, HalfCommit, Testbed, assert_mentions, command_line};

#[test]
fn every_option_takes_s3_and_a_whole_result_is_marked() {
    let Some(bucket) = Bucket::new() else { return };
    let client = bucket.sandbox.client().running_with("--local-agents 2");
    let pack = |word: &str| {
        bucket.sandbox.command("").sh(&format!("echo {word} > word; tar czf e.tgz word")).succeed();
        bucket.put("e.tgz", fs::read(bucket.sandbox.path("e.tgz")).unwrap());
    };
    pack("packed");
    for (key, content) in [
        ("run", "#!/bin/sh\ncat \"$@\""),
        ("in/a%20b.txt", "1\n"),
        ("in/d/c.txt", "2\n"),
        ("in/x", "no"),
    ] {
        bucket.put(key, content);
    }
    let options = "--file s3a://@/run --archive s3://@/e.tgz --stage-split IN=S3://@/in/**/*.txt --stage-join IN";
    let script = "./run word {IN} > {OUT}/$MPICTL_RANK; : > {OWN}/empty";
    let outputs = "--stage-out OUT=s3://@/out --stage-out OWN=s3a://@/own/{rank}";
    bucket.run(&client, options).words(&outputs.replace('@', &bucket.name)).sh(script).succeed();
    assert_eq!(
        [0, 1].map(|rank| bucket.get(&format!("out/{rank}")).unwrap()),
        ["packed\n1\n", "packed\n2\n"]
    );
    assert!(bucket.keys().ends_with(
        "in/x out/0 out/1 out/_SUCCESS own/0/_SUCCESS own/0/empty own/1/_SUCCESS own/1/empty run"
    ));
    // The nodes' unpacked copy is of the archive that was there before.
    pack("PACKED");
    assert_eq!(
        bucket.run(&client, "--archive s3://@/e.tgz cat word").succeed(),
        "PACKED\n".repeat(2)
    );
    bucket.sandbox.assert_nothing_left();
}

#[test]
fn a_listing_goes_on_past_its_first_page() {
    let Some(bucket) = Bucket::new() else { return };
    bucket.sandbox.write("line", "x\n");
    bucket.curl("--upload-file line", "/in/[1-1010]").succeed();
    let run = bucket.run(&bucket.sandbox.client(), "--stage-in IN=s3://@/in/*[05] --stage-join IN");
    assert_eq!(run.sh("wc -l < {IN}").succeed(), "202\n");
}

#[test]
fn each_node_reads_only_its_own_part_of_a_cut_file() {
    let Some(bucket) = Bucket::new() else { return };
    let text: String = (0..500_000).map(|line| format!("{line}\n")).collect();
    bucket.put("text", &text);
    let proxy = Proxy::start(Outage::Gone);
    proxy.end_outage();
    let run = bucket.run(
        &bucket.sandbox.client(),
        "--local-agents 3 --stage-split IN=s3://@/text --stage-cut IN",
    );
    run.env("AWS_ENDPOINT_URL", &proxy.url).sh("cp {IN}/text part$MPICTL_RANK").succeed();
    assert!([0, 1, 2].map(|rank| bucket.sandbox.read(&format!("part{rank}"))).concat() == text);
    assert!(proxy.carried() < text.len() * 11 / 10, "{}", proxy.carried());
}

#[test]
fn a_profile_reaches_nodes_that_lack_it_and_its_keys_show_nowhere() {
    let Some(bucket) = Bucket::new() else { return };
    let sandbox = &bucket.sandbox;
    let [id, secret, endpoint] = VARIABLES.map(|name| var(name).unwrap());
    sandbox.write("config", format!("[profile lab]\r\nendpoint_url = {endpoint}\r\n"));
    sandbox.write(
        "keys",
        format!("[lab]\naws_access_key_id = {id}\naws_secret_access_key = {secret}\n"),
    );
    let mut cluster = Cluster::with_agents(sandbox, 0);
    let admin = cluster.admin();
    let run = admin
        .mpictl("run --detach --queue-timeout 10m --stage-out")
        .arg(format!("OUT=s3://{}/out", bucket.name));
    let run = run.env("AWS_PROFILE", "lab").env("AWS_CONFIG_FILE", sandbox.path("config"));
    let run =
        run.env("AWS_SHARED_CREDENTIALS_FILE", sandbox.path("keys")).env("MPICTL_LOG", "debug");
    // These are for the ranks alone.
    let run = run.words("--env AWS_SESSION_TOKEN=stale --env AWS_ENDPOINT_URL=http://127.0.0.1:1");
    let submitted = run.sh(&format!("env | tee {{OUT}}/env; {GATE}")).finish();
    let job = submitted.text().trim().to_owned();
    ["config", "keys"].iter().for_each(|name| fs::remove_file(sandbox.path(name)).unwrap());
    cluster.add_agent("n1", "");

    let mut shown = admin.wait_for_state(&job, "RUNNING").to_string() + &submitted.stderr;
    shown.extend(sandbox.mark().processes().into_iter().map(command_line));
    sandbox.write("go", "");
    admin.mpictl("wait").arg(&job).succeed();
    shown += &(bucket.get("out/env").unwrap()
        + &admin.mpictl("logs").arg(&job).succeed()
        + &cluster.log());
    assert!(shown.contains("AWS_PROFILE=lab") && !shown.contains(&secret), "{shown}");
}

#[test]
fn what_cannot_be_read_or_written_is_refused_before_the_job_starts() {
    let Some(bucket) = Bucket::new() else { return };
    let client = bucket.sandbox.client();
    bucket.put("there/f", "kept");
    let down = format!("http://{}", Cluster::free_address());
    for (options, (name, value), mention) in [
        ("--stage-in IN=s3://@/absent", ("A", ""), "/absent: it does not exist"),
        ("--stage-in IN=s3://@/the", ("A", ""), "/the: it does not exist"),
        ("--stage-out OUT=s3://@/there", ("A", ""), "already exists"),
        ("--stage-out OUT=s3://@/there/f", ("A", ""), "already exists"),
        ("--stage-out OUT=s3://no@/out", ("A", ""), "its bucket does not exist"),
        ("--stage-out OUT=s3:///out", ("A", ""), "write s3://BUCKET/PATH"),
        ("--checkpoint-dir s3://@/there/f", ("A", ""), "it is a file"),
        (
            "--stage-out OUT=s3://@/out",
            ("AWS_SECRET_ACCESS_KEY", "mistaken"),
            "SignatureDoesNotMatch",
        ),
        ("--stage-out OUT=s3://@/out", ("AWS_SKIP_SIGNATURE", "true"), "AccessDenied"),
        ("--file s3://@/there/f", ("AWS_ACCESS_KEY_ID", ""), "no credentials for S3"),
        ("--file s3://@/there/f", ("AWS_ENDPOINT_URL", &down), "check that the S3 server is up"),
    ] {
        let outcome = bucket.run(&client, options).words("echo started").env(name, value).finish();
        assert_mentions(client.assert_failed(&outcome, 125, "staging").message(), &[mention]);
        assert!(outcome.text().is_empty() && !outcome.stderr.contains("mistaken"));
    }
    assert_eq!(bucket.keys(), "there/f");
}

#[test]
fn nothing_is_overwritten_by_another_node_or_after_the_job_has_started() {
    let Some(bucket) = Bucket::new() else { return };
    let client = bucket.sandbox.client().running_with("--local-agents 2");
    let ended =
        bucket.run(&client, "--stage-out OUT=s3://@/out").sh("echo > {OUT}/same").finish().ended();
    assert_mentions(ended.message(), &["/out/same", "more than one node"]);
    assert!(bucket.keys().is_empty() && !bucket.has_open_upload("out/same"));

    let script = format!("echo ours > {{OUT}}/$MPICTL_RANK; echo ready; {GATE}");
    let mut job = bucket.run(&client, "--stage-out OUT=s3://@/out").sh(&script).start();
    job.wait_for_output("ready", 2);
    bucket.put("out/0", "theirs");
    bucket.sandbox.write("go", "");
    assert_mentions(job.finish().ended().message(), &["/out", "already exists"]);
    assert_eq!(
        (bucket.keys().as_str(), bucket.get("out/0").unwrap().as_str()),
        ("out/0", "theirs")
    );
}

#[test]
fn a_commit_that_is_interrupted_or_loses_every_node_leaves_nothing() {
    let Some(bucket) = Bucket::new() else { return };
    let bed = Testbed::on_loopback(&bucket.sandbox, 2, "");
    let first: Uri = format!("s3://{}/0/_SUCCESS", bucket.name).parse().unwrap();
    let storages = Storages::new(Duration::from_secs(30));
    let hold = || {
        let run = bucket.run(&bed.user(), "--stage-out OUT=s3://@/{rank}");
        HalfCommit::start(&bed, run, || storages.of(&first).stat(&first).is_ok())
    };
    assert_eq!((hold().kill(&bed).code, bucket.keys().as_str()), (143, ""));
    let held = hold();
    held.shepherds.iter().for_each(|pid| kill(*pid, Signal::SIGKILL).unwrap());
    assert_eq!((held.run.finish().code, bucket.keys().as_str()), (125, ""));
    assert!(!bucket.has_open_upload("1/1"));
}

#[test]
fn a_partial_result_never_has_the_marker_of_a_whole_one() {
    let Some(bucket) = Bucket::new() else { return };
    let run =
        bucket.run(&bucket.sandbox.client(), "--stage-out OUT=s3://@/out --stage-out-on always");
    assert_eq!(run.sh("touch {OUT}/f {OUT}/_SUCCESS; exit 3").finish().code, 3);
    assert_eq!(bucket.keys(), "out/_PARTIAL out/f");
}
