//! Converts a rank's PMI requests into the coordinator's messages, and its answers back into PMI's.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytes::Bytes;
use mpictl_common::hosts::Hosts;
use mpictl_common::ids::{AttemptId, ProcessId};
use mpictl_pmi::{Answer, Request, SpawnCommand};
use mpictl_proto::v1::{self as pb, answer, request::Kind};

use crate::environment::{kvs_name, path};

/// The rank that asks, with the program that it runs.
#[derive(Clone, Copy)]
pub struct RequestingRank<'a> {
    pub process: ProcessId,
    pub app: &'a pb::App,
    pub search_path: &'a [u8],
}

pub fn from_pmi(request: Request, parent: RequestingRank<'_>) -> Kind {
    let names = |key, value| pb::Names {
        names: vec![pb::Name { key, value, publisher: Some(parent.process.into()), once: false }],
    };
    match request {
        Request::Publish { service, port } => Kind::Publish(names(service, port)),
        Request::Unpublish { service } => Kind::Unpublish(names(service, Bytes::new())),
        Request::Lookup { service } => {
            Kind::Lookup(pb::Lookup { keys: vec![service], wait: false })
        }
        Request::Spawn(spawn) => {
            let (apps, hosts) =
                spawn.commands.into_iter().map(|command| spawned_app(command, parent)).unzip();
            let preput = spawn
                .preput
                .into_iter()
                .map(|(name, value)| pb::Variable { name, value })
                .collect();
            Kind::Spawn(pb::Spawn { parent: Some(parent.process.into()), apps, preput, hosts })
        }
    }
}

pub fn to_pmi(answer: pb::Answer, id: AttemptId) -> Answer {
    match answer.result {
        None | Some(answer::Result::Fetched(_)) => Answer::Done,
        Some(answer::Result::Error(cause)) => Answer::Failed(cause),
        Some(answer::Result::SpawnedWorld(world)) => {
            Answer::Spawned { kvs_name: kvs_name(id, world) }
        }
        Some(answer::Result::Found(mut found)) => match found.names.pop() {
            Some(name) => Answer::Port(name.value),
            None => Answer::Failed("the name is not published".to_owned()),
        },
    }
}

/// Builds one program of a spawn, and the list of hosts for it. The program has its parent's
/// variables and directory, changed by the hints `wdir`, `path` and `host`.
pub fn spawned_app(command: SpawnCommand, parent: RequestingRank<'_>) -> (pb::App, pb::HostList) {
    let hint = |key: &str| {
        command
            .info
            .iter()
            .find(|(name, value)| name == key && !value.is_empty())
            .map(|(_, value)| value)
    };
    let mut app = pb::App { ranks: command.ranks, ..parent.app.clone() };
    if let Some(dir) = hint("wdir") {
        app.working_dir = join(&app.working_dir, dir);
    }
    let mut program = command.program;
    match hint("path") {
        Some(dirs) if !program.contains(&b'/') => {
            app.env.push(pb::Variable {
                name: "PATH".into(),
                value: [dirs, parent.search_path].join(&b':').into(),
            });
        }
        Some(dir) => program = join(dir, &program),
        None => {}
    }
    app.argv = [program].into_iter().chain(command.args).collect();
    let hosts = hint("host")
        .or(hint("hosts"))
        .map(|hosts| String::from_utf8_lossy(hosts))
        .unwrap_or_default();
    let hosts = match Hosts::parse_list(&hosts) {
        Ok(list) => list.as_slice().iter().map(|host| host.name.to_string()).collect(),
        Err(_) if hosts.trim_matches([' ', ',']).is_empty() => Vec::new(),
        // No node has this name, so the spawn is refused with it.
        Err(_) => vec![hosts.into_owned()],
    };
    (app, pb::HostList { hosts })
}

fn join(base: &[u8], tail: &[u8]) -> Bytes {
    let [base, tail] = [base, tail].map(|bytes| path(bytes).unwrap_or(Path::new("")));
    Bytes::copy_from_slice(base.join(tail).as_os_str().as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spawned(
        program: &'static str,
        info: &[(&'static str, &'static str)],
    ) -> (pb::App, Vec<String>) {
        let info = info.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let app = pb::App { working_dir: "/home".into(), ..Default::default() };
        let parent =
            RequestingRank { process: ProcessId::default(), app: &app, search_path: b"/bin" };
        let (app, hosts) = spawned_app(
            SpawnCommand { program: program.into(), args: vec!["x".into()], ranks: 2, info },
            parent,
        );
        (app, hosts.hosts)
    }

    #[test]
    fn hints_move_the_child_and_its_program() {
        let (app, hosts) =
            spawned("kid", &[("wdir", "run"), ("path", "/opt"), ("host", "a:2, ::1")]);
        assert_eq!(
            (&app.working_dir[..], &app.env[0].value[..]),
            (&b"/home/run"[..], &b"/opt:/bin"[..])
        );
        assert_eq!(
            (app.argv, hosts),
            (vec!["kid".into(), "x".into()], vec!["a".to_owned(), "::1".to_owned()])
        );
        assert_eq!(spawned("./kid", &[("path", "/opt")]).0.argv[0], "/opt/./kid");
        assert_eq!(spawned("/kid", &[("path", "/opt")]).0.argv[0], "/kid");
    }
}
