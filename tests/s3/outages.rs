//! A server that fails in the middle of a transfer is tried again, and never gets a part of a result.

use crate::bucket::Bucket;
use crate::proxy::{Outage, Proxy};
use crate::rig::{GATE, assert_mentions, noise, wait_until};

const SIZE: usize = 40 << 20;

#[test]
fn a_transfer_carries_on_after_an_outage() {
    let Some(bucket) = Bucket::new() else { return };
    let client = bucket.sandbox.client();
    bucket.sandbox.write("noise", noise(SIZE));
    for (run, outage) in [Outage::Gone, Outage::Busy].into_iter().enumerate() {
        let through = |options: String, script: &str| {
            let proxy = Proxy::start(outage);
            let job = bucket
                .run(&client, &options)
                .env("AWS_ENDPOINT_URL", &proxy.url)
                .sh(script)
                .start();
            proxy.wait_for_retries();
            let before = bucket.keys();
            proxy.end_outage();
            assert_eq!(job.finish().code, 0);
            (before, proxy.carried())
        };
        let (during, _) = through(format!("--stage-out OUT=s3://@/out{run}"), "cp noise {OUT}");
        assert!(!during.contains(&format!("out{run}/")), "{during}");
        let (_, carried) =
            through(format!("--stage-in IN=s3://@/out{run}/noise"), "cmp noise {IN}");
        assert!(
            carried < SIZE + (8 << 20),
            "a download starts where it stopped, but {carried} bytes came"
        );
    }
    assert_eq!(bucket.keys(), "out0/_SUCCESS out0/noise out1/_SUCCESS out1/noise");
}

#[test]
fn an_outage_that_lasts_fails_the_job_and_leaves_no_result() {
    let Some(bucket) = Bucket::new() else { return };
    let (client, proxy) = (bucket.sandbox.client(), Proxy::start(Outage::Busy));
    bucket.sandbox.write("noise", noise(SIZE));
    let run = bucket.run(&client, "--stage-out OUT=s3://@/out").env("AWS_ENDPOINT_URL", &proxy.url);
    let job = run.sh("echo small > {OUT}/a; cp noise {OUT}").start();
    wait_until("the node to give up", || {
        client.mpictl("status --json").finish().finished().contains("cannot stage out")
    });
    proxy.end_outage();
    let ended = job.finish().ended();
    ended.assert_is(125, "staging");
    assert_mentions(ended.message(), &["/out/noise", "still in"]);
    assert_eq!(bucket.keys(), "");
    assert!(!bucket.has_open_upload("out/a") && !bucket.has_open_upload("out/noise"));
}

#[test]
fn a_checkpoint_is_saved_whole_and_in_its_turn_after_an_outage() {
    let Some(bucket) = Bucket::new() else { return };
    let (client, proxy) = (bucket.sandbox.client(), Proxy::start(Outage::Gone));
    bucket.sandbox.write("noise", noise(SIZE));
    bucket.put("saved/data", "old");
    let script = format!(
        "d=$MPICTL_CHECKPOINT_DIR; cp noise $d/new; mv $d/new $d/data; echo 1 > $d/new; mv $d/new $d/latest; {GATE}"
    );
    let run =
        bucket.run(&client, "--checkpoint-dir s3://@/saved").env("AWS_ENDPOINT_URL", &proxy.url);
    let job = run.sh(&script).start();
    proxy.wait_for_retries();
    assert_eq!(
        (bucket.keys().as_str(), bucket.get("saved/data").unwrap().as_str()),
        ("saved/data", "old")
    );
    proxy.end_outage();
    wait_until("the second file", || bucket.get("saved/latest").is_some());
    bucket.run(&client, "--stage-in IN=s3://@/saved/data cmp noise {IN}").succeed();
    bucket.sandbox.write("go", "");
    job.finish().success();
}
