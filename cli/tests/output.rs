//! What the command prints and how it exits, held by the files in `snapshots/`.
//!
//! `UPDATE_SNAPSHOTS=1 cargo test -p whimbrel-cli` writes them anew.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    net::TcpListener,
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use whimbrel_protocol::SchedulerFile;

fn whimbrel(folder: &TempDir, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_whimbrel"));
    command.args(arguments.split_whitespace()).current_dir(folder).env_clear().env("WHIMBREL_SECRET", "test");
    command
}

/// Compares the exit status and the output, less the log's lines, with a snapshot. `place` stands for
/// the address that differs from run to run.
fn assert_snapshot(name: &str, command: &mut Command, place: Option<&str>) {
    let output = command.output().unwrap();
    let (stdout, stderr) =
        (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    let is_log = |line: &&str| matches!(line.split_whitespace().nth(1), Some("INFO" | "WARN"));
    let stderr: String = stderr.split_inclusive('\n').filter(|line| !is_log(line)).collect();
    let mut actual = format!("{}\n--- stdout\n{stdout}--- stderr\n{stderr}", output.status);
    if let Some(place) = place {
        actual = actual.replace(place, "[ADDRESS]");
    }
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/snapshots/{name}.txt"));
    if env::var_os("UPDATE_SNAPSHOTS").is_some() {
        fs::write(&path, &actual).unwrap();
    }
    assert_eq!(actual, fs::read_to_string(path).unwrap(), "UPDATE_SNAPSHOTS=1 accepts the new output");
}

fn assert_output(name: &str, arguments: &str) {
    assert_snapshot(name, &mut whimbrel(&TempDir::new().unwrap(), arguments), None);
}

/// Is killed when dropped.
struct Daemon(Child);

impl Daemon {
    fn scheduler(folder: &TempDir) -> (Self, String) {
        let mut command = whimbrel(folder, "scheduler --port 0 --no-dashboard --scheduler-file s.json");
        let mut daemon = Self(command.stderr(Stdio::piped()).spawn().unwrap());
        loop {
            if let Some(address) = SchedulerFile::read(&folder.path().join("s.json")).unwrap() {
                return (daemon, address.to_string());
            }
            assert_eq!(daemon.0.try_wait().unwrap(), None);
            thread::sleep(Duration::from_millis(5));
        }
    }

    fn wait_for_log(&mut self, text: &str) {
        let mut lines = BufReader::new(self.0.stderr.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains(text)), "the log ended without {text:?}");
    }

    fn stop(&mut self, signal: Signal) -> Option<i32> {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
        self.0.wait().unwrap().code()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn help_lists_every_command_and_flag() {
    assert_output("help", "--help");
    assert_output("scheduler_help", "scheduler --help");
    assert_output("worker_help", "worker --help");
}

#[test]
fn a_misspelt_command_gets_a_suggestion() {
    assert_output("misspelt", "schedular");
}

#[test]
fn a_worker_with_no_scheduler_says_how_to_name_one() {
    assert_output("no_address", "worker");
}

#[test]
fn a_command_with_no_cluster_says_how_to_name_one() {
    assert_output("no_scheduler", "jobs");
    assert_output("no_scheduler_file", "errors --scheduler-file absent.json");
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = r#"source <("$0" completions bash); COMP_WORDS=(whimbrel "$@"); COMP_CWORD=$#
                    _whimbrel whimbrel "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
    let complete = |words: &[&str]| {
        let bash =
            Command::new("bash").args(["-c", script, env!("CARGO_BIN_EXE_whimbrel")]).args(words).output();
        String::from_utf8(bash.unwrap().stdout).unwrap()
    };
    assert_eq!(complete(&["err"]), "errors\n");
    assert_eq!(complete(&["retry", "--js"]), "--json\n");
}

#[test]
fn a_malformed_address_is_explained() {
    assert_output("malformed_address", "worker tcp://127.0.0.1");
}

#[test]
fn a_bad_memory_limit_is_explained() {
    assert_output("bad_memory_limit", "worker unix://absent.sock --memory-limit plenty");
}

#[test]
fn a_worker_gives_up_on_an_address_where_nothing_answers() {
    assert_output("nothing_answers", "worker unix://absent.sock --death-timeout 0.1");
}

#[test]
fn a_port_in_use_is_named() {
    let (folder, taken) = (TempDir::new().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = taken.local_addr().unwrap();
    let place = address.to_string();
    let arguments = format!("scheduler --port {} --no-dashboard", address.port());
    assert_snapshot("port_in_use", &mut whimbrel(&folder, &arguments), Some(&place));
    let arguments = format!("scheduler --port 0 --dashboard-address {address}");
    assert_snapshot("dashboard_port_in_use", &mut whimbrel(&folder, &arguments), Some(&place));
}

#[test]
fn a_wrong_secret_fails_without_waiting_for_the_timeout() {
    let folder = TempDir::new().unwrap();
    let (_scheduler, address) = Daemon::scheduler(&folder);
    let mut worker = whimbrel(&folder, &format!("worker {address} --death-timeout 100000"));
    assert_snapshot("wrong_secret", worker.env("WHIMBREL_SECRET", "other"), Some(&address));
}

#[test]
fn both_daemons_log_a_join_and_exit_cleanly_on_a_signal() {
    for signal in [Signal::TERM, Signal::INT] {
        let folder = TempDir::new().unwrap();
        let (mut scheduler, address) = Daemon::scheduler(&folder);
        let mut command = whimbrel(&folder, "worker --scheduler-file s.json --name curlew");
        let mut worker = Daemon(command.stderr(Stdio::piped()).spawn().unwrap());
        scheduler.wait_for_log("curlew");
        worker.wait_for_log(&address);
        assert_eq!(worker.stop(signal), Some(0));
        assert_eq!(scheduler.stop(signal), Some(0));
    }
}
