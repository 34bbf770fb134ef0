//! Ranks and users on a cluster with Kerberos.

use crate::edge_node::EdgeNode;
use crate::of_site;

#[test]
fn ranks_use_hdfs_with_tokens_that_hold_no_secret_of_ours() {
    let Some(edge) = of_site(EdgeNode::new()) else { return };
    let dir = format!("/tmp/ranks-{}", fastrand::u64(..));
    // The rank has no ticket. Its own JVM would pass YARN's check of virtual memory only with these options.
    let script = format!(
        r#"set -e; export KRB5CCNAME=/none MALLOC_ARENA_MAX=2 HADOOP_OPTS="$HADOOP_OPTS -Xmx128m -XX:CompressedClassSpaceSize=64m"
        cat $MPICTL_CHECKPOINT_DIR/f | $HADOOP_HOME/bin/hadoop fs -put - {dir}/from-rank
        echo ${{CONTAINER_ID%%_*}}; test -d "$LOCAL_DIRS"; stat -c %a $HADOOP_TOKEN_FILE_LOCATION
        grep -ac mpictl $HADOOP_TOKEN_FILE_LOCATION || echo saved > $MPICTL_CHECKPOINT_DIR/g"#
    );
    edge.tool("hadoop", &format!("fs -mkdir {dir}")).succeed();
    edge.tool("hadoop", &format!("fs -put - {dir}/f")).input("restored\n").succeed();
    let run = edge.run(&format!("--set yarn.rank-memory=2G --checkpoint-dir hdfs://{dir}"));
    let outcome = run.sh(&script).finish();
    assert_eq!(
        (outcome.code, outcome.text().as_str()),
        (0, "container\n600\n0\n"),
        "{}",
        outcome.stderr
    );
    assert_eq!(
        edge.tool("hadoop", &format!("fs -cat {dir}/from-rank {dir}/g")).finish().text(),
        "restored\nsaved\n"
    );
}

#[test]
fn without_a_ticket_the_remedy_comes_before_any_call() {
    let Some(edge) = of_site(EdgeNode::new()) else { return };
    let outcome = edge.run("true").env("KRB5CCNAME", "FILE:/none").finish();
    edge.assert_failed(&outcome, 125, "internal", &["no valid ticket", "run kinit"]);
}
