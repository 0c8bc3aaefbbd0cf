//! Running `whimbrel` on other hosts through the user's own `ssh`.
//!
//! The remote command is plain `sh`. It reads its script, with the secret, from standard input, so the
//! secret is on no command line, and the user's login shell parses nothing. That input then stays open,
//! and the remote process leaves when it closes: so it ends with this process, however that ends.

use std::{collections::VecDeque, process::Stdio, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Split},
    process::{Child, ChildStderr, ChildStdin, Command},
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use whimbrel_protocol::Secret;

use super::Provider;

const LINES_KEPT: usize = 10;
const ENDING_PATIENCE: Duration = Duration::from_secs(15);
const PROGRAM: &str = "from whimbrel._cli import main; main()";
const UNREACHABLE: i32 = 255;
const NOT_FOUND: i32 = 127;

/// How to run Whimbrel on one host.
#[derive(Clone, Debug)]
pub struct Login {
    pub host: String,
    /// Arguments for `ssh`.
    pub options: Vec<String>,
    pub python: String,
}

/// One `whimbrel` command on another host.
pub struct Session {
    login: Login,
    child: Child,
    tether: Option<ChildStdin>,
    log: Split<BufReader<ChildStderr>>,
    last_lines: VecDeque<String>,
}

fn quote<'a>(words: impl IntoIterator<Item = &'a str>) -> Result<String, String> {
    shlex::try_join(words).map_err(|error| error.to_string())
}

impl Session {
    /// `prelude` and `more` are shell text, before the command and after its arguments.
    async fn open(login: &Login, prelude: &str, arguments: &[String], more: &str) -> Result<Self, String> {
        let secret = quote([Secret::load_text().map_err(|error| error.to_string())?.as_str()])?;
        let command = [&login.python, "-c", PROGRAM, "tethered"].into_iter();
        let command = quote(command.chain(arguments.iter().map(String::as_str)))?;
        let script = format!("{prelude}export WHIMBREL_SECRET={secret}; exec {command} {more}\n");
        let mut child = Command::new("ssh")
            .args(&login.options)
            // Nobody could answer a prompt. The first value of an option counts, so the user's come before.
            .args(["-o", "BatchMode=yes", "-o", "ConnectTimeout=30", "-o", "ServerAliveInterval=15", "-T"])
            .args(["--", &login.host, "sh"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            // Ctrl-C is for the user's own code.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| format!("cannot run ssh: {error}"))?;
        let mut tether = child.stdin.take().expect("it is piped");
        let log = BufReader::new(child.stderr.take().expect("it is piped")).split(b'\n');
        // If `ssh` has ended already, its status and its log say why.
        let _ = tether.write_all(script.as_bytes()).await;
        Ok(Self { login: login.clone(), child, tether: Some(tether), log, last_lines: VecDeque::new() })
    }

    /// Starts a scheduler, and gives its address.
    ///
    /// With `reached_from`, it listens where `ssh` reached the host, or at `reached_from` if that was
    /// loopback. Without, `arguments` say where.
    pub async fn scheduler(
        login: &Login,
        arguments: &[String],
        reached_from: Option<&str>,
    ) -> Result<(Self, String), String> {
        let choice = format!(
            "set -- $SSH_CONNECTION; case $3 in 127.*|::1) set -- . . {};; esac; ",
            quote(reached_from)?
        );
        let prelude = format!("{choice}export WHIMBREL_LOG=info; ");
        let arguments = [&["scheduler".into()], arguments].concat();
        let more = if reached_from.is_some() { r#"--host "$3""# } else { "" };
        let mut session = Self::open(login, &prelude, &arguments, more).await?;
        while let Some(line) = session.next_line().await {
            if let Some((_, address)) = line.split_once(" INFO scheduler at ") {
                let address = address.trim().into();
                return Ok((session, address));
            }
        }
        let (Ok(how) | Err(how)) = session.outcome().await;
        Err(format!("the scheduler did not start: {how}"))
    }

    async fn next_line(&mut self) -> Option<&str> {
        let line = String::from_utf8_lossy(&self.log.next_segment().await.ok()??).trim_end().to_owned();
        tracing::info!(host = self.login.host, "{line}");
        self.last_lines.push_back(line);
        self.last_lines.drain(..self.last_lines.len().saturating_sub(LINES_KEPT));
        self.last_lines.back().map(String::as_str)
    }

    async fn outcome(&mut self) -> Result<String, String> {
        while self.next_line().await.is_some() {}
        let status = self.child.wait().await.map_err(|error| error.to_string())?;
        let Login { host, python, .. } = &self.login;
        let how = match status.code() {
            Some(UNREACHABLE) => format!("ssh to {host} failed"),
            Some(NOT_FOUND) => format!("{host} has no interpreter {python}; name one with remote_python"),
            _ => format!("{python} on {host} ended with {status}"),
        };
        let how = self.last_lines.iter().fold(how, |text, line| format!("{text}\n  {line}"));
        if status.success() { Ok(how) } else { Err(how) }
    }

    /// Waits until it ends by itself, or ends it on `stop`.
    pub async fn run(mut self, stop: CancellationToken) -> Result<String, String> {
        if let Some(outcome) = stop.run_until_cancelled(self.outcome()).await {
            return outcome;
        }
        self.tether = None;
        let _ = timeout(ENDING_PATIENCE, self.outcome()).await;
        Ok(format!("the session on {} was ended", self.login.host))
    }
}

struct Host {
    login: Login,
    sessions: usize,
    failures: usize,
}

/// Runs a group of workers on each of some hosts.
pub struct Ssh {
    hosts: Mutex<Vec<Host>>,
    /// Those of `whimbrel worker`, but for `--name`.
    arguments: Vec<String>,
}

impl Ssh {
    pub fn new(logins: Vec<Login>, arguments: Vec<String>) -> Self {
        let hosts = logins.into_iter().map(|login| Host { login, sessions: 0, failures: 0 });
        Self { hosts: Mutex::new(hosts.collect()), arguments }
    }

    /// Takes the free host that has failed least.
    fn take_host(&self) -> Option<(usize, Login)> {
        let mut hosts = self.hosts.lock();
        let (index, host) =
            hosts.iter_mut().enumerate().min_by_key(|(_, host)| (host.sessions, host.failures))?;
        host.sessions += 1;
        Some((index, host.login.clone()))
    }
}

impl Provider for Ssh {
    fn slots(&self) -> u64 {
        0
    }

    fn run(
        self: Arc<Self>,
        name: String,
        stop: CancellationToken,
    ) -> BoxFuture<'static, Result<String, String>> {
        let host = self.take_host();
        Box::pin(async move {
            let (index, login) = host.ok_or("there is no host for workers")?;
            let arguments = [&["worker".into(), format!("--name={name}")], &self.arguments[..]].concat();
            let outcome = async { Session::open(&login, "", &arguments, "").await?.run(stop).await }.await;
            let host = &mut self.hosts.lock()[index];
            host.sessions -= 1;
            host.failures += usize::from(outcome.is_err());
            outcome
        })
    }
}
