//! The services of a coordinator in memory, called as a client calls them.

use std::time::Duration;

use mpictl_common::identity::Identity;
use mpictl_proto::v1 as pb;
use mpictl_proto::v1::jobs_client::JobsClient;

use crate::Coordinator;

#[tokio::test]
async fn a_repeated_submission_makes_one_job_while_it_is_live_and_after_it_has_ended() {
    let coordinator = Coordinator::for_one_job(Duration::from_secs(30));
    let mut jobs = JobsClient::new(coordinator.transport(Identity::User("ada".parse().unwrap())));
    let spec = pb::JobSpec {
        apps: vec![pb::App { argv: vec!["true".into()], ranks: 1, ..Default::default() }],
        timing: Some(pb::Timing { start_timeout_ms: 600_000, ..Default::default() }),
        detached: true,
        ..Default::default()
    };
    let request =
        pb::SubmitRequest { request_id: "same".into(), spec: Some(spec), ..Default::default() };
    let job = jobs.submit(request.clone()).await.unwrap().into_inner().job;
    assert_eq!(jobs.submit(request.clone()).await.unwrap().into_inner().job, job);

    jobs.kill(pb::KillRequest { job: job.clone(), signal: 15, ..Default::default() })
        .await
        .unwrap();
    coordinator.end_of_job().await.unwrap();
    assert_eq!(jobs.submit(request).await.unwrap().into_inner().job, job);
    let listed =
        jobs.list(pb::ListRequest { ended_limit: 10, ..Default::default() }).await.unwrap();
    assert_eq!(listed.into_inner().jobs.len(), 1);
}
