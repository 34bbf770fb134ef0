//! An archive is unpacked once on a host, and each job gets a copy of its own.

use super::shell;
use crate::rig::{Cluster, Sandbox};

const PACK: &str =
    "mkdir -p env/lib; cd env; echo good > lib/f; chmod 640 lib/f; touch -d @1000000 lib/f
    ln lib/f same; ln -s lib/f link; tar czf ../env.tgz .";
const SHOW: &str = "echo $(cat link; stat -c '%a %Y %h' lib/f; ls -A lib)";
const AS_PACKED: &str = "good 640 1000000 2 f\n";

#[test]
fn a_job_may_write_in_its_copy_and_nothing_changes_what_a_later_job_gets() {
    let sandbox = Sandbox::new();
    shell(&sandbox, PACK);
    let client = sandbox.client().running_with("--local-agents 2 --archive env.tgz#env");
    let check = |then: &str| {
        let outcome = client.run("").sh(&format!("cd env; {SHOW}; {then}")).finish();
        assert_eq!((outcome.code, outcome.text()), (0, AS_PACKED.repeat(2)), "{}", outcome.stderr);
    };
    let cached = "cd ../home/.cache/mpictl/files/*/*.unpacked/whole/files";
    let identity = || shell(&sandbox, &format!("{cached}; stat -c '%i %z' lib/f"));
    check("echo changed > lib/f; touch lib/new");
    let first = identity();
    check("rm -r lib");
    assert_eq!(identity(), first);

    for harm in [
        "echo evil > lib/f; touch -d @1000000 lib/f",
        "touch lib/new",
        "rm link",
        "echo evil > lib/f; touch ..",
        "chmod 777 lib/f",
    ] {
        shell(&sandbox, &format!("{cached}; {harm}"));
        check("");
    }
    sandbox.assert_nothing_left();
}

#[test]
fn unpacked_archives_count_against_the_size_of_a_cache_that_their_user_cannot_reach() {
    let (sandbox, Some(())) = (Sandbox::new(), crate::rig::root()) else { return };
    shell(&sandbox, "for name in 1 2 3 large; do
        yes $name | head -c $([ $name = large ] && echo 3M || echo 900K) > data; tar czf $name.tgz data; done");
    let mut cluster = Cluster::with_agents(&sandbox, 0);
    cluster.add_agent("n1", "--cache-size 2M");
    let user = cluster.user("nobody");
    for name in ["1", "2", "1", "3", "large"] {
        assert_eq!(
            user.run(&format!("--archive {name}.tgz head -n1 data")).succeed(),
            format!("{name}\n")
        );
    }
    let kept = format!(
        "cd {}/cache; head -qn1 */*.unpacked/whole/files/data | sort",
        cluster.agent_dir("n1").display()
    );
    assert_eq!(shell(&sandbox, &kept), "1\n3\n");
}
