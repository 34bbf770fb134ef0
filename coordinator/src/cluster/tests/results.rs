//! Tests the decision that results stay, and the choice of who undoes them.

use mpictl_proto::v1::{Milestone, UndoState};

use super::*;

impl Rig {
    /// Starts a job on three nodes, and takes it to where they give its results their names.
    fn committing() -> (Self, AttemptId) {
        let mut rig = Self::new(3);
        let output = pb::StagedOutput { name: "OUT".into(), uri: "hdfs:///out-{rank}".into() };
        let files = pb::JobFiles { outputs: vec![output], ..Default::default() };
        let id = rig.submit(spec(3, |spec| spec.files = Some(files)));
        for milestone in [Milestone::RanksFinished, Milestone::Uploaded] {
            (1..=3).for_each(|node| rig.reach(node, id, milestone));
        }
        rig.orders();
        (rig, id)
    }

    fn reach(&mut self, node: u32, id: AttemptId, milestone: Milestone) {
        self.report(node, id, ShareState::Running, |report| {
            report.set_milestone(milestone);
            report.drained = true;
        });
    }
}

#[test]
fn results_are_final_only_once_that_is_stored_and_then_nothing_fails_the_job() {
    let (mut rig, id) = Rig::committing();
    rig.disk = Err("full".into());
    (1..=3).for_each(|node| rig.reach(node, id, Milestone::Committed));
    assert!(rig.orders().is_empty());
    rig.disk = Ok(());
    rig.wait(2, &[1, 2, 3]);
    assert_eq!(rig.orders(), ["n1 Cleared", "n2 Cleared", "n3 Cleared"]);
    rig.kill(id, "");
    rig.send(Event::NodeGone(name(1), "it broke".into()));
    (2..=3).for_each(|node| rig.report(node, id, ShareState::Finished, |_| ()));
    assert_eq!(rig.verdict(id), (Reason::None, 0));
}

#[test]
fn one_share_undoes_once_none_writes_and_another_takes_over_if_it_dies() {
    let (mut rig, id) = Rig::committing();
    rig.reach(1, id, Milestone::Committed);
    rig.kill(id, "");
    for node in 1..=3 {
        assert!(rig.orders().iter().all(|order| order.ends_with("Stop")));
        rig.report(node, id, ShareState::Running, |report| report.set_undo(UndoState::Waiting));
    }
    let undo = |node: &str, perform| [(node.to_owned(), order::Kind::Undo(pb::Undo { perform }))];
    assert_eq!(std::mem::take(&mut rig.orders), undo("n1", true));
    rig.send(Event::NodeGone(name(1), "it broke".into()));
    assert_eq!(std::mem::take(&mut rig.orders), undo("n2", true));
    rig.report(2, id, ShareState::Finished, |report| report.set_undo(UndoState::Done));
    assert_eq!(std::mem::take(&mut rig.orders), undo("n3", false));
    rig.report(3, id, ShareState::Finished, |_| ());
    assert_eq!(rig.verdict(id), (Reason::Killed, 143));
}
