//! Checks a standing cluster: the user's certificate, the coordinator, the clocks and the nodes.

use std::time::{Duration, SystemTime};

use mpictl_common::fold;
use mpictl_common::states::State;
use mpictl_common::transport::Route;
use mpictl_common::trust::Credentials;
use mpictl_common::units::{count, millis, show_duration};
use mpictl_common::wording::drain_reason;
use mpictl_proto::v1::{ListNodesResponse, NodeState, NodeStatus};

use super::Finding::{self, Bad, Good, Skipped, Warning};
use crate::client::Client;
use crate::failure::Failure;
use crate::profile::Profiles;
use crate::report::{members, now_ms};

/// Clocks that differ by this much get a warning. Certificates tolerate far more, but the times in
/// logs and statuses become misleading.
const SKEW_MS: u64 = 2000;
/// For how many drained nodes the reason is given. `mpictl nodes` has them all.
const MAX_REASONS: usize = 5;

/// Runs the checks on the chosen cluster. Returns each finding with its subject.
pub async fn check(profiles: &Profiles) -> Vec<(&'static str, Finding)> {
    let credentials = match profiles.chosen().map(Credentials::load) {
        None => {
            return vec![(
                "coordinator",
                Skipped("no profile is chosen, so jobs run on this machine"),
            )];
        }
        Some(Err(error)) => return vec![("profile", Bad(error.to_string()))],
        Some(Ok(credentials)) => credentials,
    };
    let asked = list_nodes(&credentials).await;
    let mut findings = vec![("certificate", certificate(&credentials))];
    findings.extend(match asked {
        Err(failure) => vec![("coordinator", Bad(failure.message))],
        Ok((listed, before, after)) => vec![
            (
                "coordinator",
                Good(format!(
                    "{} answers in {} ms",
                    credentials.address(),
                    after.saturating_sub(before)
                )),
            ),
            ("clock", clock(listed.now_ms, before, after)),
            ("nodes", nodes(&listed.nodes)),
        ],
    });
    findings
}

/// Asks the coordinator for its nodes. Also returns this host's time before and after the call.
async fn list_nodes(credentials: &Credentials) -> Result<(ListNodesResponse, u64, u64), Failure> {
    let client = Client::connect(Route::Tls(credentials.clone().into())).await?;
    let before = now_ms();
    Ok((client.list_nodes().await?, before, now_ms()))
}

fn certificate(credentials: &Credentials) -> Finding {
    let principal = credentials.principal();
    let Ok(left) = principal.expires.duration_since(SystemTime::now()) else {
        return Bad(format!(
            "that of {} has expired; get a token from an admin, and run `mpictl login`",
            principal.identity
        ));
    };
    let text =
        format!("that of {} expires in {}", principal.identity, members::left(millis(left), 0));
    match left < principal.life / 3 {
        true => Warning(text, "it renews itself once the coordinator answers"),
        false => Good(text),
    }
}

/// Compares the coordinator's time with this host's times before and after the call that fetched it.
fn clock(theirs: u64, before: u64, after: u64) -> Finding {
    let (behind, ahead) = (theirs.saturating_sub(after), before.saturating_sub(theirs));
    if behind.max(ahead) < SKEW_MS {
        return Good("this host's agrees with the coordinator's".into());
    }
    let (by, way) = (
        show_duration(Duration::from_secs(behind.max(ahead) / 1000)),
        if behind > 0 { "behind" } else { "ahead of" },
    );
    Warning(format!("this host's is {by} {way} the coordinator's"), "run NTP on both")
}

fn nodes(nodes: &[NodeStatus]) -> Finding {
    let named = |state: NodeState| {
        fold::names(
            nodes
                .iter()
                .filter(|node| node.state == i32::from(state))
                .map(|node| node.name.as_str()),
        )
    };
    let absent = [NodeState::Suspect, NodeState::Lost].map(|state| (state, named(state)));
    let absent: Vec<_> = absent
        .iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(state, names)| format!("{names} {}", state.name()))
        .collect();
    let drained = named(NodeState::Draining);
    let reason = |node: &NodeStatus| Some(format!("; {}: {}", node.name, drain_reason(node)?));
    let reasons: String = nodes.iter().filter_map(reason).take(MAX_REASONS).collect();
    match nodes.iter().filter(|node| node.state == i32::from(NodeState::Initialized)).count() {
        0 => Bad(format!(
            "none is in service; start `mpictl agent` on one, or see `mpictl nodes`{reasons}"
        )),
        _ if !absent.is_empty() => Warning(
            absent.join(", ") + &reasons,
            "read the agent's log there, or use `mpictl node remove`",
        ),
        _ if !drained.is_empty() => Warning(
            format!("{drained} DRAINING{reasons}"),
            "a job that needs those waits for `mpictl node resume`, or until their own check passes",
        ),
        serving => Good(format!("{} in service", count(serving, "node"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_answer_is_no_skew() {
        assert!(matches!(clock(15_000, 10_000, 20_000), Good(_)));
        assert!(
            matches!(clock(90_000, 10_000, 20_000), Warning(text, _) if text.contains("1m10s behind"))
        );
        assert!(
            matches!(clock(1_000, 10_000, 20_000), Warning(text, _) if text.contains("9s ahead"))
        );
    }
}
