//! The oldest Java needs no compiler, and one that Hadoop cannot use is named.

use std::path::PathBuf;

use crate::edge_node::EdgeNode;
use crate::of_site;
use crate::rig::skip;

/// Returns something that scripts/install-javas has installed.
fn installed(name: &str) -> Option<PathBuf> {
    let home = || PathBuf::from(std::env::var_os("HOME").unwrap()).join(".cache");
    let path = std::env::var_os("XDG_CACHE_HOME")
        .map_or_else(home, PathBuf::from)
        .join("mpictl-tests/java")
        .join(name);
    if !path.exists() {
        skip("it needs scripts/install-javas");
    }
    path.exists().then_some(path)
}

#[test]
fn the_bridge_of_a_release_runs_on_a_jre_of_java_8() {
    let (Some(edge), Some(jre), Some(jar)) =
        (of_site(EdgeNode::new()), installed("8/jre"), installed("bridge.jar"))
    else {
        return;
    };
    assert!(!jre.join("bin/javac").exists());
    let run = edge.run(&format!("--set yarn.bridge-jar={} echo ran", jar.display()));
    let outcome = run.env("JAVA_HOME", jre).finish();
    assert_eq!((outcome.code, outcome.text().as_str()), (0, "ran\n"), "{}", outcome.stderr);
}

#[test]
fn a_java_that_is_too_new_for_hadoop_is_named_with_the_remedy() {
    let (Some(edge), Some(java)) = (of_site(EdgeNode::new()), installed("25/lib/jvm")) else {
        return;
    };
    let outcome = edge.run("true").env("JAVA_HOME", java).finish();
    edge.assert_failed(&outcome, 125, "internal", &["Java 23 or later", "set JAVA_HOME"]);
}
