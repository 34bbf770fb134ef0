//! A real coordinator on loopback, with a state directory on disk, and any real agents.

use std::fs::{self, DirBuilder};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use mpictl_common::task;
use mpictl_common::transport::{Route, Transport};
use mpictl_common::trust::{Credentials, JoinToken};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::Result;
use crate::usage::Usage;

const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Cluster {
    mpictl: PathBuf,
    address: SocketAddr,
    /// Further options for each coordinator.
    options: String,
    coordinator: Option<Child>,
    standby: Option<Child>,
    agents: Vec<Child>,
    home: TempDir,
}

impl Cluster {
    pub async fn start(mpictl: &Path) -> Result<Self> {
        Self::with_options(mpictl, "--web 0").await
    }

    pub async fn with_options(mpictl: &Path, options: &str) -> Result<Self> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let mut cluster = Self {
            mpictl: mpictl.into(),
            address,
            options: options.into(),
            coordinator: None,
            standby: None,
            agents: Vec::new(),
            home: tempfile::tempdir()?,
        };
        cluster.restart().await?;
        until("the coordinator", async || cluster.output_of("nodes").await.is_ok()).await?;
        Ok(cluster)
    }

    /// Kills the coordinator with SIGKILL and starts a new one. It does not wait for the new one to
    /// answer.
    pub async fn restart(&mut self) -> Result<()> {
        if let Some(mut old) = self.coordinator.take() {
            old.kill().await?;
        }
        self.coordinator = Some(
            self.daemon(&format!(
                "coordinator --state-dir state --listen {} {}",
                self.address, self.options
            ))?
            .spawn()?,
        );
        Ok(())
    }

    /// Starts a second coordinator, and waits until the admin's profile names it.
    pub async fn add_standby(&mut self) -> Result<()> {
        let (address, dir) =
            (TcpListener::bind("127.0.0.1:0")?.local_addr()?, self.home().join("standby"));
        DirBuilder::new().mode(0o700).create(&dir)?;
        fs::copy(self.home().join("state/ca.key"), dir.join("ca.key"))?;
        let words = format!("coordinator --state-dir standby --listen {address} {}", self.options);
        self.standby = Some(self.daemon(&words)?.spawn()?);
        until("the standby", async || {
            let _ = self.output_of("nodes").await;
            fs::read_to_string(self.home().join("state/admin.toml"))
                .is_ok_and(|it| it.contains(&address.to_string()))
        })
        .await
    }

    pub async fn add_agents(&mut self, count: usize, cores: u32) -> Result<()> {
        let token = self.token(count).await?.expose();
        for number in 1..=count {
            let mut agent = self.daemon(&format!(
                "agent --name n{number} --state-dir n{number} --allow-root --cores {cores}"
            ))?;
            self.agents.push(agent.env("MPICTL_TOKEN", &token).spawn()?);
        }
        until("the agents", async || {
            self.output_of("nodes")
                .await
                .is_ok_and(|list| list.matches("INITIALIZED").count() == count)
        })
        .await
    }

    /// Returns the newest protocol that the coordinator speaks, so that the first release can be measured too.
    pub async fn protocol_version(&self) -> Result<u32> {
        let is_first_release = self.output_of("--version").await?.contains(" 0.1.");
        Ok(if is_first_release { 1 } else { mpictl_proto::PROTOCOL_VERSION })
    }

    pub fn coordinator(&self) -> Usage {
        Usage(self.coordinator.as_ref().and_then(Child::id).unwrap_or_default())
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn first_agent(&self) -> Usage {
        Usage(self.agents.first().and_then(Child::id).unwrap_or_default())
    }

    pub async fn token(&self, uses: usize) -> Result<JoinToken> {
        Ok(self.output_of(&format!("token create --uses {uses}")).await?.parse()?)
    }

    pub async fn connect(&self) -> Result<Transport> {
        let admin = Credentials::load(&self.home.path().join("state/admin.toml"))?;
        Ok(Route::Tls(admin.into()).connect().await?.transport)
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(&self.mpictl);
        command
            .args(words.split(' '))
            .current_dir(&self.home)
            .env("MPICTL_PROFILE", "state/admin.toml");
        command.envs(["TMPDIR", "XDG_STATE_HOME"].map(|name| (name, self.home.path())));
        command.stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    /// Runs an mpictl command, and returns its output if it succeeds.
    pub async fn output_of(&self, words: &str) -> Result<String> {
        text_of(words, self.command(words).output().await?)
    }

    /// Runs an mpictl command, and returns how many seconds it took.
    pub async fn time(&self, words: &str) -> Result<f64> {
        task::blocking(self.timer(words)).await?
    }

    /// Returns a function that does the same, and blocks. A task would hear of the command's end only after
    /// thousands of simulated agents have had their turn.
    pub fn timer(&self, words: &str) -> impl FnMut() -> Result<f64> + use<> {
        let (mut command, words) = (self.command(words).into_std(), words.to_owned());
        move || {
            let start = Instant::now();
            text_of(&words, command.output()?).map(|_| start.elapsed().as_secs_f64())
        }
    }

    fn daemon(&self, words: &str) -> Result<Command> {
        let mut command = self.command(words);
        command.stderr(
            fs::File::options().append(true).create(true).open(self.home.path().join("log"))?,
        );
        Ok(command)
    }
}

fn text_of(words: &str, output: std::process::Output) -> Result<String> {
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout)?),
        false => Err(format!("mpictl {words}: {}", String::from_utf8_lossy(&output.stderr)).into()),
    }
}

/// Waits until a condition holds. `what` names it in the error after a timeout.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) -> Result<()> {
    let start = Instant::now();
    while !holds().await {
        if start.elapsed() > WAIT_TIMEOUT {
            return Err(format!("waited {WAIT_TIMEOUT:?} for {what}").into());
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}
