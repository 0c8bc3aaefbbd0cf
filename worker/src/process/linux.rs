//! What only Linux has: sealed memory, event descriptors, and the process tree in `/proc`.

use std::{
    collections::HashSet,
    fs, io,
    os::fd::OwnedFd,
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{EventfdFlags, eventfd},
    fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create},
    param::{clock_ticks_per_second, page_size},
    process::{self, Pid, PidfdFlags, Signal, WaitOptions},
};

/// How long to keep killing a tree that keeps growing.
const SWEEP_LIMIT: Duration = Duration::from_secs(2);
const KEPT_ZOMBIES: usize = 32;

/// Shared memory that nobody can resize, so that touching its mapping never raises SIGBUS.
pub(super) fn fixed_memory(size_bytes: u64) -> io::Result<OwnedFd> {
    let file = memfd_create("whimbrel-link", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&file, size_bytes)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// A descriptor that [`ring`] makes readable.
pub(super) fn bell() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

pub(super) fn ring(bell: &OwnedFd) {
    // It fails only when the count is full, and then the bell is readable already.
    let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
}

pub(super) fn silence(bell: &OwnedFd) {
    let _ = rustix::io::read(bell, &mut [0; 8]);
}

/// A descriptor that becomes readable when this process ends. A closed socket does not tell that,
/// since a forked child may hold it open.
pub(super) fn own_pidfd() -> Option<OwnedFd> {
    process::pidfd_open(process::getpid(), PidfdFlags::empty()).ok()
}

/// Makes this process adopt its orphaned descendants, and lets it hold a descriptor for each input.
pub fn become_executor() {
    let _ = process::set_child_subreaper(Some(process::getpid()));
    whimbrel_protocol::raise_descriptor_limit();
}

/// Reaps adopted orphans. They cannot be told from the children of a thread that has ended, for
/// which user code may yet wait, so the newest are left.
pub(super) fn reap_orphans() {
    let own = std::process::id();
    let adopted = numbers_in(&format!("/proc/{own}/task/{own}/children"));
    let zombies = adopted.into_iter().filter(|&pid| Status::of(pid).is_some_and(|status| status.zombie));
    for zombie in zombies.rev().skip(KEPT_ZOMBIES).filter_map(to_pid) {
        let _ = process::waitpid(Some(zombie), WaitOptions::NOHANG);
    }
}

/// Kills every descendant of this process, then ends it without running any handler.
pub fn end_process_tree(code: i32) -> ! {
    sweep(|| tree(std::process::id()).split_off(1), Signal::KILL, usize::MAX);
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Kills an executor that has not been reaped, and all below it.
pub(super) fn kill_tree(root: u32) {
    // While it lives it adopts orphans, so all are found below it.
    signal(root, Signal::STOP);
    let frozen = sweep(|| tree(root).split_off(1), Signal::STOP, usize::MAX);
    // A stop waits for one of its threads to run, but a kill takes them all at once. So it dies first:
    // a task that saw its child die could still report a result from half of that child's work.
    signal(root, Signal::KILL);
    frozen.into_iter().for_each(|pid| signal(pid, Signal::KILL));
}

/// Kills what a dead executor left: all in its session, and all that inherited its marker.
pub(super) fn kill_strays(session: u32, born: u64, marker: &str) {
    if let Some(group) = to_pid(session) {
        let _ = process::kill_process_group(group, Signal::KILL);
    }
    let stray = |&pid: &u32| {
        Status::of(pid).is_some_and(|status| {
            status.born >= born && (status.session == session || has_variable(pid, marker))
        })
    };
    sweep(|| numbered_entries("/proc").filter(stray).collect(), Signal::KILL, usize::MAX);
}

/// Whether an entry of the environment that the process started with begins like this.
pub(super) fn has_variable(pid: u32, start: &str) -> bool {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    environment.split(|&byte| byte == 0).any(|entry| entry.starts_with(start.as_bytes()))
}

/// Signals what `find` finds, again while it finds something new, since any of them may have been forking.
/// Gives all that it signalled.
pub(super) fn sweep(mut find: impl FnMut() -> Vec<u32>, sent: Signal, most_rounds: usize) -> HashSet<u32> {
    // The numbers in another namespace's `/proc` would name other processes here.
    if !fs::read_link("/proc/self").is_ok_and(|own| own.as_os_str() == &*std::process::id().to_string()) {
        return HashSet::new();
    }
    let (mut signalled, start) = (HashSet::new(), Instant::now());
    for _ in (0..most_rounds).take_while(|_| start.elapsed() < SWEEP_LIMIT) {
        let fresh: Vec<_> = find().into_iter().filter(|&pid| signalled.insert(pid)).collect();
        if fresh.is_empty() {
            break;
        }
        fresh.into_iter().for_each(|pid| signal(pid, sent));
        thread::sleep(Duration::from_millis(1));
    }
    signalled
}

pub(super) fn signal(pid: u32, signal: Signal) {
    if let Some(pid) = to_pid(pid) {
        let _ = process::kill_process(pid, signal);
    }
}

fn to_pid(pid: u32) -> Option<Pid> {
    Pid::from_raw(pid.try_into().ok()?)
}

/// When the process started, in clock ticks since boot.
pub(super) fn birth(pid: u32) -> u64 {
    Status::of(pid).map_or(0, |status| status.born)
}

/// What a process and its descendants use.
#[derive(Clone, Copy, Debug, Default)]
pub struct TreeUsage {
    /// Resident memory that is backed by no file or segment.
    pub private_bytes: u64,
    /// Including that of the children that they have reaped.
    pub cpu_time: Duration,
}

pub fn tree_usage(root: u32) -> TreeUsage {
    let mut usage = TreeUsage::default();
    for pid in tree(root) {
        let ticks = Status::of(pid).map_or(0, |status| status.cpu_ticks);
        usage.cpu_time += Duration::from_millis(ticks * 1000 / clock_ticks_per_second());
        let share = if pid == root { None } else { anonymous_share_bytes(pid) };
        usage.private_bytes += share.or_else(|| anonymous_bytes(pid)).unwrap_or(0);
    }
    usage
}

fn anonymous_bytes(pid: u32) -> Option<u64> {
    let pages = numbers_in(&format!("/proc/{pid}/statm"));
    Some(u64::from(pages.get(1)?.saturating_sub(*pages.get(2)?)) * page_size() as u64)
}

/// A forked child shares most of its pages with its parent, and would count them again. Asking for
/// its share walks its page tables, which is worth it only when it looks large.
fn anonymous_share_bytes(pid: u32) -> Option<u64> {
    let whole = anonymous_bytes(pid).filter(|&bytes| bytes > 8 << 20)?;
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
    let line = rollup.lines().find_map(|line| line.strip_prefix("Private_Dirty:"))?;
    Some(whole.min(line.split_whitespace().next()?.parse::<u64>().ok()? << 10))
}

/// The root, then its descendants.
pub(super) fn tree(root: u32) -> Vec<u32> {
    // Kernels built without lists of children need every process's parent instead.
    let listed = fs::exists("/proc/thread-self/children").unwrap_or(false);
    let parents: Vec<_> = match listed {
        true => Vec::new(),
        false => numbered_entries("/proc").filter_map(|pid| Some((pid, Status::of(pid)?.parent))).collect(),
    };
    let (mut tree, mut seen, mut next) = (vec![root], HashSet::from([root]), 0);
    while let Some(&pid) = tree.get(next) {
        next += 1;
        let threads = numbered_entries(&format!("/proc/{pid}/task"));
        let children = threads.flat_map(|thread| numbers_in(&format!("/proc/{pid}/task/{thread}/children")));
        let others = parents.iter().filter(|(_, parent)| *parent == pid).map(|(child, _)| *child);
        tree.extend(children.chain(others).filter(|&child| seen.insert(child)));
    }
    tree
}

pub(super) fn numbered_entries(folder: &str) -> impl Iterator<Item = u32> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

fn numbers_in(path: &str) -> Vec<u32> {
    let text = fs::read_to_string(path).unwrap_or_default();
    text.split_whitespace().map(|word| word.parse().unwrap_or(u32::MAX)).collect()
}

/// Some fields of `/proc/PID/stat`.
pub(super) struct Status {
    pub(super) zombie: bool,
    parent: u32,
    pub(super) group: u32,
    session: u32,
    cpu_ticks: u64,
    pub(super) born: u64,
}

impl Status {
    pub(super) fn of(pid: u32) -> Option<Self> {
        let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The command's name comes in brackets, and may hold anything.
        let after_name = str::from_utf8(bytes.rsplit(|&byte| byte == b')').next()?).ok()?;
        let fields: Vec<_> = after_name.split_whitespace().collect();
        let number = |position: usize| fields.get(position - 3)?.parse::<u64>().ok();
        Some(Self {
            zombie: *fields.first()? == "Z",
            parent: number(4)? as u32,
            group: number(5)? as u32,
            session: number(6)? as u32,
            cpu_ticks: (14..=17).filter_map(number).sum(),
            born: number(22)?,
        })
    }
}

/// Such as `SIGSEGV`.
pub(crate) fn signal_name(number: i32) -> String {
    macro_rules! name {
        ($($signal:ident)*) => {
            match number {
                $(libc::$signal => stringify!($signal).into(),)*
                _ => format!("signal {number}"),
            }
        };
    }
    name!(SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1 SIGSEGV SIGUSR2 SIGPIPE
          SIGALRM SIGTERM SIGXCPU SIGXFSZ SIGVTALRM SIGPROF SIGIO SIGPWR SIGSYS)
}
