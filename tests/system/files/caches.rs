//! Tests what coordinators and nodes keep, for whom, and what they do when there is no room.

use nix::sys::signal::Signal;

use super::{files_in, shell};
use crate::rig::{Cluster, GATE, Sandbox, SmallDisk, assert_mentions, noise, root, wait_until};

#[test]
fn each_user_has_a_cache_of_their_own_and_owns_their_files() {
    let Some(()) = root() else { return };
    let sandbox = Sandbox::new();
    let cluster = Cluster::with_agents(&sandbox, 1);
    shell(&sandbox, "echo secret > f; tar cf f.tar f");
    for name in ["nobody", "daemon"] {
        let run = cluster.user(name).run("--file f#g --archive f.tar stat -c %U f g");
        assert_eq!(run.succeed(), format!("{name}\n").repeat(2));
        let cache = format!("cd ../agents/n1/cache/$(id -u {name}); stat -c %U:%a:%F . * | sort");
        let (file, dir) = (format!("{name}:600:regular file\n"), format!("{name}:700:directory\n"));
        assert_eq!(shell(&sandbox, &cache), format!("{file}{dir}{dir}"));
        assert_eq!(files_in(&sandbox, &format!("coordinator/files/{name}")).len(), 2);
    }
    sandbox.assert_nothing_left();
}

#[test]
fn caches_keep_to_their_sizes_and_a_damaged_one_does_no_harm() {
    let sandbox = Sandbox::new();
    let address = Cluster::free_address();
    let mut cluster = Cluster::start(sandbox.client(), address, "coordinator", "--cache-size 350K");
    cluster.add_agent("n1", "--cache-dir cache --cache-size 250K");
    let admin = cluster.admin();
    let mut sums = Vec::new();
    for (name, size) in [("a", 100_001), ("b", 100_002), ("c", 100_003), ("d", 100_004)] {
        sandbox.write(name, noise(size));
        sums.push(admin.run(&format!("--file {name}#f sha256sum f")).succeed()[..64].to_owned());
    }
    let holds = |dir, kept: &[String]| {
        let found = files_in(&sandbox, dir);
        found.len() == kept.len() && kept.iter().all(|sum| found.iter().any(|it| it.ends_with(sum)))
    };
    assert!(holds("coordinator/files", &sums[1..]) && holds("work/cache", &sums[2..]));

    let damage = format!("printf x | dd conv=notrunc status=none of=$(echo cache/*/{})", sums[3]);
    shell(&sandbox, &damage);
    assert!(admin.run("--file d sha256sum d").succeed().starts_with(&sums[3]));

    let outcome = admin.run("--file a --file b --file c --file d true").finish();
    assert_mentions(
        admin.assert_failed(&outcome, 125, "staging").message(),
        &["350 KiB", "--cache-size"],
    );
}

#[test]
fn full_caches_refuse_nothing_that_fits_even_of_jobs_at_once() {
    let sandbox = Sandbox::new();
    let address = Cluster::free_address();
    let mut cluster = Cluster::start(sandbox.client(), address, "coordinator", "--cache-size 1M");
    cluster.add_agent("n1", "--cache-dir cache --cache-size 500K");
    // Each directory takes 320 KiB, so three fit together, however many jobs bring each.
    let fill = "rm -rf a b c; for d in a b c; do mkdir $d; head -c 320K /dev/urandom > $d.all
        split -b 8K $d.all $d/; done";
    for _ in 0..3 {
        shell(&sandbox, fill);
        let runs = ["a", "a", "b", "b", "c"].map(|dir| {
            let check = format!("cat {dir}/* | cmp - {}.all", sandbox.path(dir).display());
            cluster.admin().run("--file").arg(dir).sh(&check).start()
        });
        for outcome in runs.map(|run| run.finish()) {
            assert_eq!(outcome.code, 0, "{}", outcome.stderr);
        }
        assert!(files_in(&sandbox, "coordinator/files").len() * 8 <= 1024);
        assert!(files_in(&sandbox, "work/cache").len() * 8 <= 500);
    }
}

#[test]
fn a_damaged_upload_is_sent_again_and_the_users_file_is_not_blamed() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    cluster.add_agent("n1", "--cache-dir cache");
    let admin = cluster.admin();
    sandbox.write("data", noise(700_000));
    let check = format!("cmp data {}", sandbox.path("data").display());
    let damage = |how: &str| {
        shell(&sandbox, &format!("rm -rf cache/*/*; f=$(echo ../coordinator/files/*/*); {how}"))
    };
    let overwrite = "printf damage | dd conv=notrunc status=none of=$f";
    let wait = |job: &str| admin.mpictl("wait").arg(job).finish();

    // Damage between jobs is found before the next is submitted, also after a restart.
    admin.run("--file data").sh(&check).succeed();
    for (how, restart) in [(overwrite, false), (overwrite, true), ("truncate -s 9 $f", true)] {
        damage(how);
        if restart {
            cluster.stop_coordinator(Signal::SIGTERM);
            cluster.start_coordinator();
        }
        assert_eq!(wait(&admin.detach("--file data", &check)).code, 0);
    }

    // Damage while a job is queued is mended by its client, if it has one.
    let queued = || admin.json("status")[0]["state"] == "PENDING";
    for how in [overwrite, "rm $f"] {
        admin.wait_for_state(&admin.detach("-n 4", GATE), "RUNNING");
        let run = admin.run("-n 4 --file data").sh(&check).start();
        wait_until("the job to be queued", queued);
        damage(&format!("{how}; touch go"));
        assert_eq!(run.finish().code, 0);
        shell(&sandbox, "rm go");
    }
    admin.detach("-n 4", GATE);
    let job = admin.detach("--file data", &check);
    damage(&format!("{overwrite}; touch go"));
    assert_mentions(wait(&job).refusal(125), &["coordinator's copy", "submit the job again"]);
    assert_eq!(wait(&admin.detach("--file data", &check)).code, 0);
}

#[test]
fn a_bad_copy_among_many_small_files_is_sent_again() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    cluster.add_agent("n1", "--cache-dir cache");
    let admin = cluster.admin();
    shell(&sandbox, "mkdir many; head -c 300K /dev/urandom | split -b 2K - many/");
    let check = format!("diff -r many {}", sandbox.path("many").display());
    for how in ["printf damage | dd conv=notrunc status=none of=$f", "rm $f"] {
        admin.wait_for_state(&admin.detach("-n 4", GATE), "RUNNING");
        let run = admin.run("-n 4 --file many").sh(&check).start();
        wait_until("the job to be queued", || admin.json("status")[0]["state"] == "PENDING");
        assert_eq!(files_in(&sandbox, "coordinator/files").len(), 150);
        let choose = "rm -rf cache/*/*; f=$(ls ../coordinator/files/*/* | head -n 1)";
        shell(&sandbox, &format!("{choose}; {how}; touch go"));
        assert_eq!(run.finish().code, 0);
        shell(&sandbox, "rm go");
    }
}

#[test]
fn a_full_disk_on_a_node_names_the_file_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    let Some(disk) = SmallDisk::new(&sandbox, "1m") else { return };
    sandbox.write("large", noise(2 << 20));
    shell(&sandbox, "head -c 2M /dev/zero > zeros; tar czf zeros.tgz zeros");
    for (option, name) in [("--file", "large"), ("--archive", "zeros.tgz")] {
        let run = disk.client.run(option).arg(name).arg("true").env("TMPDIR", sandbox.path("disk"));
        let ended = disk.client.assert_failed(&run.finish(), 125, "staging");
        assert_mentions(ended.message(), &[name, "free some space", "TMPDIR"]);
        assert_eq!(disk.client.command("ls -A disk").succeed(), "");
    }
    assert!(files_in(&sandbox, "home").is_empty());
}

#[test]
fn a_full_disk_on_the_coordinator_or_at_the_destination_leaves_nothing_there() {
    let sandbox = Sandbox::new();
    let Some(disk) = SmallDisk::new(&sandbox, "4m") else { return };
    let mut cluster =
        Cluster::start(disk.client.clone(), Cluster::free_address(), "coordinator", "");
    shell(&sandbox, "ln -s $PWD/disk ../coordinator/files");
    cluster.add_agent("n1", "");
    sandbox.write("large", noise(5 << 20));
    let admin = cluster.admin();
    let ended = admin.assert_failed(&admin.run("--file large true").finish(), 125, "staging");
    assert_mentions(ended.message(), &["large", "coordinator", "No space left"]);

    let ended = admin.run("--stage-out OUT=disk/out cp large {OUT}").finish().ended();
    ended.assert_is(125, "staging");
    assert_mentions(ended.message(), &["disk/out/large", "No space left", "still in"]);
    assert_eq!(admin.command("find disk -type f -o -name *out*").succeed(), "");
    shell(&sandbox, "cmp large ../tmp/mpictl-results-*/OUT/large");
}
