//! Converts the programs of a PMIx spawn into the shepherd's messages.

use bytes::Bytes;
use mpictl_proto::v1 as pb;

use super::ffi::{App, Info, Value};

/// Converts one program. A hint of its own wins over a hint of the whole spawn.
pub fn command(app: App, job_hints: &[Info]) -> pb::PmixCommand {
    let hint = |wanted: &str| {
        app.hints.iter().chain(job_hints).find_map(|(key, value)| match value {
            Value::Text(text) if key == wanted => Some(text.clone()),
            _ => None,
        })
    };
    let hosts = hint("pmix.host").unwrap_or_default();
    let working_dir = hint("pmix.wdir").unwrap_or(app.directory);
    let variable = |entry: &Bytes| {
        let at = entry.iter().position(|byte| *byte == b'=')?;
        Some(pb::Variable { name: entry.slice(..at), value: entry.slice(at + 1..) })
    };
    let app = pb::App {
        argv: [app.command].into_iter().chain(app.argv.into_iter().skip(1)).collect(),
        ranks: app.ranks.try_into().unwrap_or(0),
        working_dir,
        env: app.env.iter().filter_map(variable).collect(),
        chosen_env: Vec::new(),
    };
    pb::PmixCommand { app: Some(app), hosts }
}
