//! Jobs on Kubernetes. Each is one Job, whose pod holds the coordinator and makes the workers' pods.
//!
//! | Runs | Files |
//! |---|---|
//! | In `run` | `provider`, then `submission`. It creates the `manifests`, which are made of `config`, `template`, `size` and `selection`. |
//! | In later commands | `find` and `list`, with the `record` that `run` left and the `result` that the coordinator left |
//! | In the coordinator's pod | `coordinator_pod`. `supply` creates and deletes the pods that `workers` decides on. |
//! | In each worker's pod | `worker_pod` runs an agent |
//!
//! `api` makes every call, and `watch` and `pod_state` follow pods. A pod gets the binary and its
//! secrets by `handover`. `mounted` is the way without the API, in which a manifest starts `run` and
//! its workers.

mod api;
mod cluster;
mod config;
mod coordinator_pod;
mod find;
mod handover;
mod list;
mod manifests;
mod mounted;
mod pod_state;
mod provider;
mod record;
mod result;
mod selection;
mod size;
mod submission;
mod supply;
mod template;
mod watch;
mod worker_pod;
mod workers;

pub use self::mounted::Pair;
pub use self::provider::KubernetesProvider;
