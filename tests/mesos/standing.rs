//! The standing form, which needs no master: an agent takes the attribute string of the Mesos agent.

use serde_json::json;

use crate::rig::{Cluster, Sandbox, assert_mentions};

#[test]
fn an_agent_takes_mesos_attributes_and_spark_constraints_select_it() {
    let sandbox = Sandbox::new();
    let mut cluster = Cluster::with_agents(&sandbox, 1);
    let agent =
        sandbox.client().mpictl("agent --name m1 --allow-root --attr level=4 --mesos-attributes");
    let agent =
        agent.arg("rack:r 1;level:3\nlanes:[1-5, 9-9]").env("MPICTL_TOKEN", cluster.token(""));
    cluster.adopt("m1", agent.start_resident());
    let admin = cluster.admin();
    let expected = json!({ "rack": "r1", "level": "4", "lanes": "[1-5,9-9]" });
    assert_eq!(admin.json("nodes")[0]["attributes"], expected);
    let run = admin.run("--constraint rack:r1;level:2;lanes:9");
    assert_eq!(run.sh("echo $MPICTL_NODE").succeed(), "m1\n");

    let mistake = sandbox.client().mpictl("agent --mesos-attributes rack=r1").finish();
    assert_mentions(mistake.refusal(2), &["NAME:VALUE"]);
}
