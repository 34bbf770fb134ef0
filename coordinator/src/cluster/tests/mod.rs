//! The cluster driven by hand, with a store that answers at once unless a test holds it back.

mod restarts;
mod results;
mod sharing;
mod storing;

use std::collections::HashMap;

use mpictl_common::collective;
use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_common::signal::Signal;
use mpictl_proto::v1::{self as pb, JobState, RankState, Reason, ShareState, news, order, to_node};

use prost::Message;

use super::*;

pub fn spec(ranks: u32, change: impl FnOnce(&mut pb::JobSpec)) -> Spec {
    let mut spec = pb::JobSpec {
        apps: vec![pb::App { argv: vec!["app".into()], ranks, ..Default::default() }],
        timing: Some(pb::Timing {
            grace_ms: 10_000,
            start_timeout_ms: 300_000,
            ..Default::default()
        }),
        detached: true,
        ..Default::default()
    };
    change(&mut spec);
    spec.try_into().unwrap()
}

struct Rig {
    cluster: Cluster,
    now: Time,
    disk: Result<(), String>,
    /// The disk has only its reserve left.
    is_full: bool,
    /// No write of a job ends.
    is_stalled: bool,
    orders: Vec<(String, order::Kind)>,
    ended: HashMap<JobId, pb::JobStatus>,
    rejected: Vec<JobId>,
    jobs: u64,
    /// The size of every change of a live job so far.
    bytes_written: usize,
    node_answers: Vec<Result<(), String>>,
}

impl Rig {
    /// Nodes n1, n2 and so on, of one core each.
    fn new(nodes: u32) -> Self {
        let cluster = Cluster::new(
            Settings { timeouts: Timeouts::default(), policy: Policy::STANDING },
            Time(0),
        );
        let (orders, ended, rejected, jobs, bytes_written, node_answers) = Default::default();
        let (now, disk) = (Time(0), Ok(()));
        let (is_full, is_stalled) = (false, false);
        let mut rig = Self {
            cluster,
            now,
            disk,
            is_full,
            is_stalled,
            orders,
            ended,
            rejected,
            jobs,
            bytes_written,
            node_answers,
        };
        (1..=nodes).for_each(|node| rig.hello(node, &[]));
        rig
    }

    fn send(&mut self, event: Event) {
        self.cluster.handle(event, self.now);
        self.drain();
    }

    fn drain(&mut self) {
        for effect in self.cluster.drain_effects(self.now) {
            match effect {
                Effect::Save(..) if self.is_stalled => {}
                Effect::Save(job, record) if self.is_full && record.begins_work() => {
                    self.send(Event::Saved(job, Err("disk full".into())));
                }
                Effect::Save(job, record) => {
                    if let Record::Live(change) = &record {
                        let parts = change.parts.values().flatten().chain([&change.head]);
                        self.bytes_written += parts.map(Message::encoded_len).sum::<usize>();
                    }
                    if let (Record::Ended { status, .. }, Ok(())) = (record, &self.disk) {
                        self.ended.insert(job, *status);
                    }
                    self.send(Event::Saved(job, self.disk.clone()));
                }
                Effect::Send(node, message) => {
                    let to_node::Message::Order(order) = *message else { continue };
                    self.orders.push((node.to_string(), order.order.unwrap().kind.unwrap()));
                }
                Effect::SaveNode(node, _) | Effect::ForgetNode(node) => {
                    self.send(Event::NodeSaved(node, self.disk.clone()));
                }
                Effect::AnswerNode(_, result) => self.node_answers.push(result),
                Effect::Reject(job, _) => self.rejected.push(job),
                _ => {}
            }
        }
    }

    /// Lets time pass, with heartbeats from the nodes named.
    fn wait(&mut self, seconds: u64, alive: &[u32]) {
        for _ in 0..seconds {
            self.now = self.now + Duration::from_secs(1);
            alive
                .iter()
                .for_each(|node| self.send(Event::Ping(name(*node), pb::Heartbeat::default())));
            self.drain();
        }
    }

    fn hello(&mut self, node: u32, shares: &[AttemptId]) {
        let facts = pb::NodeFacts { cores: 1, ..Default::default() };
        let hello = Hello {
            facts,
            incarnation: "boot".into(),
            stateful: true,
            shares: shares.iter().copied().collect(),
            sent_at_ms: self.now.0,
            last_epoch: None,
            free_ports: Vec::new(),
            fault: String::new(),
        };
        self.send(Event::LinkUp(name(node), Box::new(hello)));
    }

    fn submit(&mut self, spec: Spec) -> AttemptId {
        self.jobs += 1;
        let job = JobId::from_bits(self.jobs);
        self.send(Event::Submit {
            job,
            owner: "user".parse().unwrap(),
            request_id: job.to_string(),
            spec,
        });
        AttemptId { job, attempt: 1 }
    }

    fn kill(&mut self, id: AttemptId, request_id: &str) {
        let (by, request_id) = ("user".parse().unwrap(), request_id.to_owned());
        self.send(Event::Kill { job: id.job, signal: Signal::TERM, now: false, by, request_id });
    }

    fn request(&mut self, node: u32, id: AttemptId, number: u64, kind: pb::request::Kind) {
        let request = pb::Request { number, settled_below: number, kind: Some(kind) };
        self.send(Event::News(name(node), id, Box::new(news::Kind::Request(request))));
    }

    fn report(
        &mut self,
        node: u32,
        id: AttemptId,
        state: ShareState,
        change: impl FnOnce(&mut pb::Report),
    ) {
        let mut report = pb::Report {
            state: state.into(),
            drained: state >= ShareState::Finished,
            ..Default::default()
        };
        change(&mut report);
        self.send(Event::News(name(node), id, Box::new(news::Kind::Report(report))));
    }

    fn fail(&mut self, node: u32, id: AttemptId, exit_code: u32) {
        let failure =
            pb::Verdict { reason: Reason::RankExit.into(), exit_code, message: "exited".into() };
        let failure =
            pb::Failure { kind: pb::FailureKind::RankEnded.into(), verdict: Some(failure) };
        self.report(node, id, ShareState::ErrorFinished, |report| report.failures = vec![failure]);
    }

    fn contribute(&mut self, node: u32, id: AttemptId, sequence: u64, has_release: bool) {
        let collective = pb::CollectiveId {
            participants: vec![Default::default()],
            sequence,
            ..Default::default()
        };
        for chunk in collective::chunks(&collective, &format!("{node}").into()) {
            self.send(Event::News(
                name(node),
                id,
                Box::new(news::Kind::Contribution(pb::CollectiveChunk { has_release, ..chunk })),
            ));
        }
    }

    /// The orders since the last call, as `n1 Assign`.
    fn orders(&mut self) -> Vec<String> {
        let kind = |kind: order::Kind| format!("{kind:?}").split('(').next().unwrap().to_owned();
        self.orders.drain(..).map(|(node, order)| format!("{node} {}", kind(order))).collect()
    }

    fn verdict(&self, id: AttemptId) -> (Reason, u32) {
        let verdict = self.ended[&id.job].verdict.as_ref().unwrap();
        (verdict.reason(), verdict.exit_code)
    }
}

fn name(node: u32) -> NodeName {
    format!("n{node}").parse().unwrap()
}

fn restartable(spec: &mut pb::JobSpec) {
    spec.restart = Some(pb::RestartPolicy { restarts: 1, ..Default::default() });
}

#[test]
fn ranks_that_were_stopped_for_a_forgotten_cause_are_no_success() {
    let mut rig = Rig::new(2);
    let id = rig.submit(spec(2, restartable));
    rig.orders();
    rig.report(1, id, ShareState::ErrorFinished, |report| report.stopped = true);
    assert_eq!(rig.orders(), ["n2 Stop"]);
    rig.report(2, id, ShareState::Finished, |_| ());
    assert_eq!(rig.verdict(id), (Reason::Internal, 125));
}

#[test]
fn the_first_failure_decides_and_stops_the_rest() {
    let mut rig = Rig::new(2);
    let id = rig.submit(spec(2, |_| ()));
    assert_eq!(rig.orders(), ["n1 Assign", "n2 Assign"]);
    rig.fail(2, id, 3);
    assert_eq!(rig.orders(), ["n1 Stop"]);
    rig.fail(1, id, 9);
    assert_eq!(rig.orders(), ["n1 Release", "n2 Release"]);
    assert_eq!(rig.verdict(id), (Reason::RankExit, 3));
    assert!(
        rig.cluster.summary(id.job).unwrap().verdict.is_none(),
        "the end is shown only once the nodes are clean"
    );
    [1, 2].into_iter().for_each(|node| {
        rig.send(Event::News(name(node), id, Box::new(news::Kind::Released(pb::Released {}))))
    });
    assert_eq!(rig.cluster.job_count(), 0);
}

#[test]
fn a_rank_that_skips_a_barrier_fails_the_job_in_either_order() {
    for order in [[1, 2], [2, 1]] {
        let mut rig = Rig::new(2);
        let id = rig.submit(spec(2, |_| ()));
        for node in order {
            let (share, state, barriers) = if node == 1 {
                (ShareState::Finished, RankState::Finished, 0)
            } else {
                (ShareState::Running, RankState::WiringUp, 1)
            };
            let process = Some(pb::Process { world: 0, rank: node - 1 });
            let rank =
                pb::RankStatus { process, state: state.into(), barriers, ..Default::default() };
            rig.report(node, id, share, |report| report.ranks = vec![rank]);
        }
        rig.report(2, id, ShareState::ErrorFinished, |_| ());
        assert_eq!(rig.verdict(id), (Reason::NoFinalize, 1));
    }
}

#[test]
fn jobs_start_in_order_and_a_hopeless_one_blocks_nobody() {
    let mut rig = Rig::new(2);
    let refused = rig.submit(spec(3, |_| ()));
    assert_eq!(rig.verdict(refused), (Reason::Unschedulable, 125));
    let patient =
        rig.submit(spec(3, |spec| spec.timing.as_mut().unwrap().queue_timeout_ms = Some(5000)));
    let [first, wide, narrow] = [1, 2, 1].map(|ranks| rig.submit(spec(ranks, |_| ())));
    let state = |rig: &Rig, id: AttemptId| rig.cluster.summary(id.job).unwrap().state();
    assert_eq!(
        [first, wide, narrow].map(|id| state(&rig, id)),
        [JobState::Starting, JobState::Pending, JobState::Pending]
    );
    rig.report(1, first, ShareState::Finished, |_| ());
    assert_eq!([wide, narrow].map(|id| state(&rig, id)), [JobState::Starting, JobState::Pending]);
    rig.wait(5, &[1, 2]);
    assert!(
        rig.ended[&patient.job]
            .verdict
            .as_ref()
            .unwrap()
            .message
            .contains("needs 3 cores, with 2 in the cluster")
    );
}

#[test]
fn a_restart_waits_out_the_lost_nodes_lease() {
    let mut rig = Rig::new(2);
    let id = rig.submit(spec(1, restartable));
    rig.report(1, id, ShareState::Running, |_| ());
    rig.orders();
    rig.wait(41, &[2]);
    assert_eq!(rig.orders(), [""; 0]);
    rig.wait(1, &[2]);
    assert_eq!(rig.orders(), ["n2 Assign"]);
    rig.fail(1, id, 3);
    rig.report(2, AttemptId { attempt: 2, ..id }, ShareState::Finished, |_| ());
    assert_eq!(rig.verdict(id), (Reason::None, 0));
}

#[test]
fn a_node_that_went_first_takes_the_blame_from_ranks() {
    let mut rig = Rig::new(2);
    let id = rig.submit(spec(2, |_| ()));
    rig.send(Event::LinkDown(name(2)));
    rig.fail(1, id, 15);
    rig.wait(38, &[1]);
    assert_eq!(rig.verdict(id), (Reason::NodeLost, 125));
}

#[test]
fn a_new_link_gets_again_only_what_it_lacks() {
    let mut rig = Rig::new(2);
    let id = rig.submit(spec(2, |_| ()));
    rig.orders();
    rig.hello(1, &[]);
    assert_eq!(rig.orders(), ["n1 Assign"]);
    [1, 2].into_iter().for_each(|node| rig.contribute(node, id, 1, false));
    assert_eq!(rig.orders(), ["n1 ReleaseChunk", "n2 ReleaseChunk"]);
    rig.hello(1, &[id]);
    rig.hello(2, &[id]);
    rig.orders();
    rig.contribute(1, id, 1, true);
    rig.contribute(2, id, 1, false);
    assert_eq!(rig.orders(), ["n2 ReleaseChunk"]);
}

#[test]
fn a_lost_node_that_comes_back_gets_no_job_until_its_old_ranks_are_gone() {
    let mut rig = Rig::new(1);
    let old = rig.submit(spec(1, |_| ()));
    rig.wait(38, &[]);
    rig.hello(1, &[old]);
    rig.orders();
    rig.submit(spec(1, |_| ()));
    assert_eq!(rig.orders(), [""; 0]);
    rig.send(Event::News(name(1), old, Box::new(news::Kind::Released(pb::Released {}))));
    assert_eq!(rig.orders(), ["n1 Assign"]);
}

#[test]
fn a_world_cancelled_while_the_disk_is_full_is_stopped_once_it_has_room() {
    let mut rig = Rig::new(2);
    let id = rig.submit(spec(1, |_| ()));
    let apps = spec(1, |_| ()).message().apps.clone();
    let kind = Some(pb::request::Kind::Spawn(pb::Spawn { apps, ..Default::default() }));
    let request = pb::Request { number: 1, settled_below: 1, kind };
    rig.send(Event::News(name(1), id, Box::new(news::Kind::Request(request))));
    rig.disk = Err("disk full".into());
    rig.report(2, id, ShareState::Running, |report| {
        report.failed_worlds.insert(1, "no program".into());
    });
    rig.orders();
    rig.disk = Ok(());
    rig.wait(1, &[1, 2]);
    assert_eq!(rig.orders(), ["n1 World", "n2 World", "n1 Answer"]);
}

#[test]
fn a_transfer_is_told_with_its_counts_and_without() {
    let mut rig = Rig::new(1);
    let id = rig.submit(spec(1, |spec| spec.files = Some(pb::JobFiles::default())));
    let transfer = Some(pb::Transfer { done: 1, total: 2 });
    rig.report(1, id, ShareState::Assigned, |report| report.transfer = transfer);
    let summary = rig.cluster.summary(id.job).unwrap();
    assert_eq!(summary.progress, "0 of 1 node ready; staging in: 1 B of 2 B");
    assert_eq!(summary.steady_progress(), "0 of 1 node ready; staging in");
}

#[test]
fn a_lost_node_takes_jobs_again_although_a_client_suspended_and_resumed_during_the_write() {
    let mut rig = Rig::new(1);
    let job = rig.submit(spec(1, |spec| spec.detached = false)).job;
    rig.cluster.handle(Event::NodeGone(name(1), "it died".into()), rig.now);
    assert!(rig.cluster.drain_effects(rig.now).iter().any(|it| matches!(it, Effect::Save(..))));
    rig.cluster.handle(Event::ClientSpoke { job, suspended: true }, rig.now);
    rig.cluster.handle(Event::Saved(job, Ok(())), rig.now);
    rig.send(Event::ClientSpoke { job, suspended: false });
    rig.hello(1, &[]);
    rig.orders();
    rig.submit(spec(1, |_| ()));
    assert_eq!(rig.orders(), ["n1 Assign"]);
}

#[test]
fn only_the_first_restarts_get_a_notice() {
    let mut rig = Rig::new(1);
    let policy = pb::RestartPolicy { restarts: 50, on_any_failure: true, ..Default::default() };
    let job = rig.submit(spec(1, |spec| spec.restart = Some(policy))).job;
    for attempt in 1..=40 {
        rig.fail(1, AttemptId { job, attempt }, 3);
        rig.wait(120, &[1]);
    }
    let summary = rig.cluster.summary(job).unwrap();
    assert_eq!((summary.attempt, summary.notices.len()), (41, 33));
    assert!(summary.notices[32].contains("attempt 34 of 51; later restarts get no notice"));
}

#[test]
fn a_large_result_is_left_for_another_thread_to_pack() {
    let mut rig = Rig::new(2);
    let id = rig.submit(spec(2, |_| ()));
    let participants = vec![Default::default()];
    let barrier = pb::CollectiveId { participants, sequence: 1, ..Default::default() };
    for node in [2, 1] {
        for chunk in collective::chunks(&barrier, &vec![node as u8; 600_000].into()) {
            rig.cluster.handle(
                Event::News(name(node), id, Box::new(news::Kind::Contribution(chunk))),
                rig.now,
            );
        }
    }
    let effects = rig.cluster.drain_effects(rig.now);
    let [Effect::SendLargeResult(result)] = &effects[..] else { panic!("{}", effects.len()) };
    assert_eq!(result.nodes, [name(1), name(2)]);
    let (packed, mut joiner) = (result.data.pack(), collective::Joiner::default());
    let whole = packed.chunks(&barrier).find_map(|chunk| joiner.push(&chunk).unwrap()).unwrap();
    assert!(whole == [vec![1; 600_000], vec![2; 600_000]].concat());
}

#[test]
fn waiting_lookups_and_spawns_are_refused_past_their_caps() {
    let megabyte = bytes::Bytes::from(vec![b'x'; 1 << 20]);
    let lookup = pb::request::Kind::Lookup(pb::Lookup { keys: vec![megabyte.clone()], wait: true });
    let apps = vec![pb::App { argv: vec!["app".into()], ranks: 1, ..Default::default() }];
    let preput = vec![pb::Variable { name: "key".into(), value: megabyte }];
    let spawn = pb::request::Kind::Spawn(pb::Spawn { apps, preput, ..Default::default() });
    for (kind, cap) in [(lookup, 64), (spawn, 256)] {
        let mut rig = Rig::new(2);
        let id = rig.submit(spec(2, |_| ()));
        rig.orders();
        for number in 1..=cap {
            let request = pb::Request { number, settled_below: 1, kind: Some(kind.clone()) };
            rig.send(Event::News(name(1), id, Box::new(news::Kind::Request(request))));
        }
        let [(_, order::Kind::Answer(answer))] = &rig.orders[..] else {
            panic!("{}", rig.orders.len())
        };
        assert_eq!(answer.number, cap);
        assert!(format!("{answer:?}").contains(&format!("at most {cap} MiB")), "{answer:?}");
    }
}
