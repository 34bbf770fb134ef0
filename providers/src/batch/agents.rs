//! Runs an allocation's launchers from the job's submission to its end.
//!
//! An agent reads its token from its standard input and stops when that closes, so none outlives
//! us. Where a launcher passes no input, the token waits in a private file until all have joined.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use mpictl_common::host_names;
use mpictl_common::ids::NodeName;
use mpictl_common::spec::Spec;
use mpictl_common::units::{count, show_duration};
use mpictl_common::verdict;
use mpictl_proto::v1::Verdict;
use tempfile::NamedTempFile;
use tokio::process::Command;

use super::agent_command;
use super::allocation::Allocation;
use super::launcher::Launcher;
use super::processes::Processes;
use super::slurm_job::SlurmJob;
use super::srun::Step;
use crate::link::{ProviderLink, ProviderMessage};
use crate::start_failure::StartFailure;

/// How many of the hosts that are awaited are named.
const MAX_NAMED_HOSTS: usize = 3;
/// How often Slurm is asked within a node timeout whether the job is suspended, while an agent is silent.
const SUSPENSION_CHECKS: u32 = 4;

/// Starts every host's agent, reports those that end, and stops them all when the job is over. A
/// failure is sent over the link and not returned, since the agents must still be stopped.
pub async fn provide(
    allocation: Allocation,
    spec: Spec,
    link: ProviderLink,
) -> Result<(), Verdict> {
    let mut processes = Processes::new(&allocation.binary);
    let mut awaited = allocation.members.iter().map(|host| host.name.clone()).collect();
    let work = async {
        match start_agents(&allocation, &spec, link.clone(), &mut processes, &mut awaited).await {
            Ok(()) => report_losses(&link, &mut processes).await,
            Err(verdict) => link.tell(ProviderMessage::Failed(verdict)).await,
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        () = link.closing() => {}
        () = work => {}
        () = report_suspensions(&allocation, link.clone()) => {}
    }
    // A launcher that is still waiting to start its agent would not notice its input closing.
    processes.stop(awaited.is_empty()).await;
    Ok(())
}

/// Starts the launchers, and returns once every host's agent has joined.
async fn start_agents(
    allocation: &Allocation,
    spec: &Spec,
    mut link: ProviderLink,
    processes: &mut Processes,
    awaited: &mut BTreeSet<NodeName>,
) -> Result<(), Verdict> {
    let hosts = allocation.host_count();
    let token = link.token(hosts, spec.queue_timeout().unwrap_or(spec.start_timeout())).await?;
    let line = format!("{}\n", token.expose());
    let file =
        allocation.token_dir.as_deref().map(|dir| write_token_file(&line, dir)).transpose()?;
    let path = file.as_ref().map(|it| it.path());
    for (hosts, command, reads_input) in commands(allocation, spec, &link, path).await {
        let program = command.as_std().get_program().display().to_string();
        let input = if reads_input { line.as_str() } else { "" };
        processes.start(hosts, command, input).await.map_err(|error| {
            let (cause, is_agent) = (format!("{program}: {error}"), program == allocation.binary);
            let remedy = match StartFailure::of_message(&cause).filter(|_| is_agent) {
                Some(failure) => failure.explain("batch.binary"),
                None => "check PATH, or set batch.launcher".to_owned(),
            };
            verdict::internal(format!("cannot run {cause}; {remedy}"))
        })?;
        // The coordinator shares this thread, and the first agents are already dialling it.
        tokio::task::yield_now().await;
    }
    loop {
        {
            let wanted = link.wanted.borrow_and_update();
            awaited.retain(|host| !wanted.nodes.contains_key(host));
        }
        if awaited.is_empty() {
            return Ok(());
        }
        link.tell(ProviderMessage::Progress(progress(hosts as usize, awaited))).await;
        tokio::select! {
            Ok(()) = link.wanted.changed() => {}
            (host, cause) = processes.next_end() => {
                return Err(verdict::internal(format!("no agent started on host {host}: {cause}")));
            }
        }
    }
}

/// Tells the coordinator of each launcher that ends while the job runs.
async fn report_losses(link: &ProviderLink, processes: &mut Processes) {
    loop {
        let (host, cause) = processes.next_end().await;
        // Ranks may outlive their launcher.
        link.tell(ProviderMessage::Abandoned(host, cause)).await;
    }
}

/// Tells the coordinator when agents are silent because Slurm has suspended the job. Under salloc,
/// this process is not suspended with them. It never returns.
async fn report_suspensions(allocation: &Allocation, mut link: ProviderLink) {
    while let Some(id) = &allocation.slurm_job
        && link.wanted.wait_for(|wanted| wanted.has_silent_nodes).await.is_ok()
    {
        match SlurmJob::ask(id).await {
            Ok(job) if job.is_suspended => link.tell(ProviderMessage::Suspended).await,
            Ok(_) => {}
            Err(cause) => {
                let notice = format!("cannot tell whether Slurm has suspended the job: {cause}");
                link.tell(ProviderMessage::Notice(notice)).await;
            }
        }
        tokio::time::sleep(allocation.hosting.node_timeout / SUSPENSION_CHECKS).await;
    }
    std::future::pending().await
}

/// Returns the Slurm steps that cover `hosts`. If Slurm does not say what the job holds, it warns the
/// user and returns one plain step.
async fn slurm_steps(
    allocation: &Allocation,
    spec: &Spec,
    link: &ProviderLink,
    hosts: Vec<NodeName>,
) -> Vec<Step> {
    let id = allocation.slurm_job.as_deref().unwrap_or_default();
    let outlives_nodes = spec.restarts() > 0 || spec.min_ranks().is_some();
    match Step::plan(id, &hosts, outlives_nodes).await {
        Ok(steps) => steps,
        Err(cause) => {
            let notice = format!("ranks may not get all of the job's GPUs, if it has any: {cause}");
            link.tell(ProviderMessage::Notice(notice)).await;
            vec![Step::plain(hosts)]
        }
    }
}

/// Returns the commands that start the agents. With each come its hosts, and whether it takes the
/// token as its input.
async fn commands(
    allocation: &Allocation,
    spec: &Spec,
    link: &ProviderLink,
    file: Option<&Path>,
) -> Vec<(Vec<NodeName>, Command, bool)> {
    let agent = |name: Option<&NodeName>, file: Option<&Path>| {
        let source = file.map_or("-".into(), |file| file.to_string_lossy());
        let join_timeout = show_duration(allocation.hosting.node_timeout).to_string();
        let words = [
            &allocation.binary,
            agent_command::NAME,
            "--token-file",
            &source,
            "--join-timeout",
            &join_timeout,
        ];
        let name = name.into_iter().flat_map(|name| ["--name", name.as_str()]);
        words.into_iter().chain(name).map(str::to_owned).collect::<Vec<_>>()
    };
    let hosts: Vec<_> = allocation.members.iter().map(|host| host.name.clone()).collect();
    let remote = match &allocation.launcher {
        Launcher::EachHost(remote) => remote,
        Launcher::Srun => {
            let steps = slurm_steps(allocation, spec, link, hosts).await;
            let named = !allocation.whole || steps.len() > 1;
            let start = |step: Step| {
                let command = step.command(named, &agent(None, file));
                (step.hosts, command, file.is_none())
            };
            return steps.into_iter().map(start).collect();
        }
    };
    let on_host = |host: NodeName| {
        // Grid Engine has counted the job's script as a task here, and might refuse another.
        if host_names::is_this_machine(host.as_str()) {
            let mut command = Command::new(&allocation.binary);
            command.args(&agent(Some(&host), None)[1..]);
            return (vec![host], command, true);
        }
        let command = remote.command(&host, &agent(Some(&host), file));
        (vec![host], command, file.is_none())
    };
    hosts.into_iter().map(on_host).collect()
}

/// Writes the token to a file in `dir`. Only its owner can read the file, and dropping it removes
/// it.
fn write_token_file(line: &str, dir: &Path) -> Result<NamedTempFile, Verdict> {
    let write = || {
        let mut file = NamedTempFile::with_prefix_in(".mpictl-token-", dir)?;
        file.write_all(line.as_bytes())?;
        // NFS would otherwise hold the bytes back until the file is closed.
        file.as_file().sync_all().map(|()| file)
    };
    write().map_err(|error: std::io::Error| {
        verdict::internal(format!(
            "cannot leave the agents' token in {}: {}; set batch.token-dir to a directory that \
             every host shares",
            dir.display(),
            error.kind()
        ))
    })
}

/// Says how many hosts are ready, and names some that are not.
fn progress(hosts: usize, awaited: &BTreeSet<NodeName>) -> String {
    let names: Vec<&str> = awaited.iter().take(MAX_NAMED_HOSTS).map(NodeName::as_str).collect();
    let more = match awaited.len() - names.len() {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    let (ready, hosts) = (hosts - awaited.len(), count(hosts, "host"));
    format!("{ready} of {hosts} ready; no agent yet on {}{more}", names.join(", "))
}
