//! Follows some pods for as long as that is wanted, across broken connections.

use std::pin::Pin;
use std::time::Instant;

use futures_util::{Stream, StreamExt, stream};
use kube::api::WatchEvent;
use mpictl_common::backoff::{Backoff, LONGEST_PAUSE};
use tokio::time::timeout;

use super::api::{Api, ApiError, Kind, WATCH_TIME};
use super::pod_state::Pod;

pub enum PodNews {
    /// These are all the pods, by a list that was asked for at this time.
    All(Vec<Pod>, Instant),
    Changed(Box<Pod>),
    Removed(Box<Pod>),
    /// The pods cannot be followed now. The watch keeps trying.
    Failed(ApiError),
}

type Events = Pin<Box<dyn Stream<Item = kube::Result<WatchEvent<Pod>>> + Send>>;

enum Step {
    List,
    /// The changes since this version are to be asked for.
    Watch(String),
    Read(Events),
}

struct Watcher {
    api: Api,
    labels: String,
    step: Step,
    backoff: Backoff,
}

/// The news of the pods that have some labels. It starts with a list of them all, and has such a list
/// again after each break.
pub struct PodWatch(Pin<Box<dyn Stream<Item = PodNews> + Send>>);

impl PodWatch {
    pub fn new(api: &Api, labels: String) -> Self {
        let watcher =
            Watcher { api: api.clone(), labels, step: Step::List, backoff: Backoff::default() };
        Self(Box::pin(stream::unfold(watcher, |mut it| async { Some((it.next().await, it)) })))
    }

    /// Waits for news. None is lost if the wait is cancelled.
    pub async fn next(&mut self) -> PodNews {
        match self.0.next().await {
            Some(news) => news,
            None => std::future::pending().await,
        }
    }
}

impl Watcher {
    async fn next(&mut self) -> PodNews {
        loop {
            match std::mem::replace(&mut self.step, Step::List) {
                Step::List => return self.list().await.unwrap_or_else(PodNews::Failed),
                Step::Watch(version) => match self.api.watch_pods(&self.labels, &version).await {
                    Ok(events) => self.step = Step::Read(Box::pin(events)),
                    Err(error) => return PodNews::Failed(error),
                },
                Step::Read(mut events) => {
                    // The server ends a watch by then, so a longer silence is a dead connection.
                    let news = match timeout(WATCH_TIME, events.next()).await {
                        Ok(Some(Ok(WatchEvent::Added(pod) | WatchEvent::Modified(pod)))) => {
                            Some(PodNews::Changed(Box::new(pod)))
                        }
                        Ok(Some(Ok(WatchEvent::Deleted(pod)))) => {
                            Some(PodNews::Removed(Box::new(pod)))
                        }
                        Ok(Some(Ok(WatchEvent::Bookmark(_)))) => None,
                        _ => continue,
                    };
                    (self.step, self.backoff) = (Step::Read(events), Backoff::default());
                    if let Some(news) = news {
                        return news;
                    }
                }
            }
        }
    }

    async fn list(&mut self) -> Result<PodNews, ApiError> {
        self.backoff.pause(LONGEST_PAUSE).await;
        let asked_at = Instant::now();
        let list = self.api.list(Kind::Pod, &self.labels).await?;
        self.step = Step::Watch(list.metadata.resource_version.unwrap_or_default());
        Ok(PodNews::All(list.items, asked_at))
    }
}
