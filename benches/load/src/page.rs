//! Measures what open pages cost the coordinator, with real agents, real ranks and real browsers.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use tokio::process::Command;

use crate::cluster::{Cluster, until};
use crate::{Result, table};

const AGENTS: usize = 16;
const RANKS: usize = 4000;
const PAGES: usize = 10;
const MEASURED_FOR: Duration = Duration::from_secs(30);
/// How long the browsers get to start before that.
const WARM_UP: Duration = Duration::from_secs(30);
/// Every rank writes to both streams. Rank 0, whose output the pages show, goes on with ten lines a second.
const SCRIPT: &str = "echo started; echo started >&2; [ $MPICTL_RANK = 0 ] || exec sleep 3600
    while sleep 0.1; do echo a line of progress; done";

pub async fn cost(mpictl: &Path) -> Result<()> {
    let mut cluster = Cluster::start(mpictl).await?;
    cluster.add_agents(AGENTS, (RANKS / AGENTS) as u32).await?;
    let run =
        cluster.command(&format!("run --detach -n {RANKS} sh -c")).arg(SCRIPT).output().await?;
    let job = String::from_utf8(run.stdout)?.trim().to_owned();
    let logs = format!("logs --stdout {job}");
    until("the ranks", async || {
        cluster.output_of(&logs).await.is_ok_and(|it| it.matches("started").count() == RANKS)
    })
    .await?;
    let link = cluster.output_of(&format!("web {job}")).await?;

    table(
        &format!("{AGENTS} real agents: a job of {RANKS} ranks, and pages open on it in Chromium"),
        &["Pages", "Sent each second", "Coordinator's CPU"],
    );
    let mut browsers = Vec::new();
    for pages in [0, PAGES] {
        // Each page has a browser of its own, since a tab in the background asks nothing.
        for number in browsers.len()..pages {
            let profile = cluster.home().join(format!("browser-{number}"));
            let mut browser = Command::new("chromium");
            browser.args([
                "--headless",
                "--disable-gpu",
                "--disable-background-networking",
                "--disable-component-update",
            ]);
            browser.args([
                "--no-sandbox",
                "--remote-debugging-port=0",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            ]);
            browser.arg(format!("--user-data-dir={}", profile.display())).arg(link.trim());
            browsers.push(browser.stderr(Stdio::null()).kill_on_drop(true).spawn()?);
        }
        tokio::time::sleep(WARM_UP).await;
        let usage = cluster.coordinator();
        let (start, cpu, written) = (Instant::now(), usage.all_cpu()?, usage.written()?);
        tokio::time::sleep(MEASURED_FOR).await;
        let seconds = start.elapsed().as_secs_f64();
        let percent = 100.0 * (usage.all_cpu()? - cpu).as_secs_f64() / seconds;
        println!(
            "| {pages} | {:.2} MB | {percent:.1}% of a core |",
            (usage.written()? - written) / seconds
        );
    }
    cluster.output_of(&format!("kill {job}")).await?;
    cluster.command("wait").arg(job).output().await?;
    Ok(())
}
