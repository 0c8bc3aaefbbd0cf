//! The thread that reads the stacks of running tasks: every 10 ms for the profile, and on request.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use pyo3::{intern, prelude::*};
use whimbrel_protocol::message::{Frame, SAMPLE_INTERVAL, Sampled};
use whimbrel_worker::{executor::Stacks, process::Written};

use super::{dump::Dump, frames::with_frames, interrupt::Target, link::Link};

/// The innermost frame of a slot thread that is not its task's.
pub(super) const SLOT_FUNCTION: &str = "_run_slot";
/// A stack is cut to this many of its outermost frames, and as many of its innermost.
const FRAMES_AT_EACH_END: usize = 100;
const REPORT_EVERY: Duration = Duration::from_millis(200);
const IDLE_AFTER: Duration = Duration::from_secs(2);
const IDLE_INTERVAL: Duration = Duration::from_millis(50);
/// Sampling pauses for this many times as long as it took, so that deep stacks cost no more.
const PAUSE_FACTOR: u32 = 100;
/// The interpreter hands its lock over within 5 ms, unless native code holds it.
const LOCK_PATIENCE: Duration = Duration::from_millis(200);

type Request = Sender<Stacks>;

/// Samples on this thread until the link ends.
#[pyfunction]
pub(super) fn sample_stacks(link: &Bound<'_, Link>, owns_process: bool) -> PyResult<()> {
    let py = link.py();
    let dump = owns_process.then(|| Dump::prepare(py)).transpose()?;
    let (requests, requested) = mpsc::channel();
    let answerer = Arc::new(Answerer { link: link.clone().unbind(), requests, dump: Mutex::new(dump) });
    let link = link.get();
    link.endpoint.on_stack_request(move |request| {
        let answerer = answerer.clone();
        let _ = thread::Builder::new().name("whimbrel-stacks".into()).spawn(move || answerer.answer(request));
    });

    let mut sampler =
        Sampler { link, requested, counts: HashMap::new(), owed: Duration::ZERO, reported: Instant::now() };
    let mut pause = SAMPLE_INTERVAL;
    loop {
        let began = Instant::now();
        let Some(due) = py.detach(|| {
            let sampler = &mut sampler;
            sampler.wait(pause)
        }) else {
            return Ok(());
        };
        let (since, reading) = (due.busy_since.unwrap_or(began), Instant::now());
        // A frame that will not be read costs one sample.
        let stacks = read_stacks(py, link).unwrap_or_default();
        sampler.count(&stacks, &due.tickets, reading - since);
        pause = SAMPLE_INTERVAL.max(reading.elapsed() * PAUSE_FACTOR).min(REPORT_EVERY);
        if let Some(request) = due.request {
            let _ = request.send(stacks.into_iter().map(|(ticket, _, frames)| (ticket, frames)).collect());
        }
    }
}

struct Sampler<'a> {
    link: &'a Link,
    requested: Receiver<Request>,
    counts: HashMap<(String, Vec<Frame>), u64>,
    /// Running time that has yet to make up a whole sample.
    owed: Duration,
    reported: Instant,
}

/// The reason to take the interpreter lock.
struct Due {
    request: Option<Request>,
    /// The jobs that ran before the lock was asked for.
    tickets: Vec<u64>,
    /// Set if the executor was idle during the wait.
    busy_since: Option<Instant>,
}

impl Sampler<'_> {
    /// Sleeps until a task runs or somebody asks. `None` once the link has ended.
    fn wait(&mut self, mut pause: Duration) -> Option<Due> {
        let (began, mut busy_since) = (Instant::now(), None);
        while !self.link.endpoint.is_closed() {
            let request = self.requested.recv_timeout(pause).ok();
            let tickets: Vec<_> =
                self.link.targets.lock().iter().filter_map(|target| target.ticket()).collect();
            if !self.counts.is_empty() && (tickets.is_empty() || self.reported.elapsed() >= REPORT_EVERY) {
                let sampled = |((function, frames), count)| Sampled { function, frames, count };
                self.link.endpoint.report_samples(self.counts.drain().map(sampled).collect());
                self.reported = Instant::now();
            }
            if request.is_some() || !tickets.is_empty() {
                return Some(Due { request, tickets, busy_since });
            }
            busy_since = Some(Instant::now());
            pause = if began.elapsed() < IDLE_AFTER { SAMPLE_INTERVAL } else { IDLE_INTERVAL };
        }
        None
    }

    /// The wait for the lock counts too, for the jobs that ran all through it.
    fn count(&mut self, stacks: &[(u64, String, Vec<Frame>)], earlier: &[u64], elapsed: Duration) {
        self.owed += elapsed;
        let samples = (self.owed.as_micros() / SAMPLE_INTERVAL.as_micros()) as u32;
        self.owed -= SAMPLE_INTERVAL * samples;
        for (ticket, function, frames) in stacks.iter().filter(|_| samples > 0) {
            let count = if earlier.contains(ticket) { samples } else { samples.min(2) };
            *self.counts.entry((function.clone(), frames.clone())).or_default() += u64::from(count);
        }
    }
}

/// The ticket, function name and frames of each running job.
fn read_stacks(py: Python<'_>, link: &Link) -> PyResult<Vec<(u64, String, Vec<Frame>)>> {
    let targets = link.targets.lock().clone();
    with_frames(py, |current| {
        let mut stacks = Vec::new();
        for target in &targets {
            if let (Some(ticket), Some(frame)) = (target.ticket(), current.get_item(target.ident)?) {
                stacks.push((ticket, target.function(), frames_from(frame)?));
            }
        }
        Ok(stacks)
    })
}

fn frames_from(mut frame: Bound<'_, PyAny>) -> PyResult<Vec<Frame>> {
    let (py, mut frames) = (frame.py(), Vec::new());
    let text = |value: Bound<'_, PyAny>| PyResult::Ok(value.str()?.to_string_lossy().into_owned());
    while !frame.is_none() {
        let code = frame.getattr(intern!(py, "f_code"))?;
        let function = text(code.getattr(intern!(py, "co_name"))?)?;
        if function == SLOT_FUNCTION {
            break;
        }
        let file = text(code.getattr(intern!(py, "co_filename"))?)?;
        let first_line = code.getattr(intern!(py, "co_firstlineno"))?.extract()?;
        let line = frame.getattr(intern!(py, "f_lineno"))?.extract().unwrap_or(first_line);
        frames.push(Frame { function, file, line, first_line });
        frame = frame.getattr(intern!(py, "f_back"))?;
    }
    if frames.len() > 2 * FRAMES_AT_EACH_END {
        frames.drain(FRAMES_AT_EACH_END..frames.len() - FRAMES_AT_EACH_END);
    }
    frames.reverse();
    Ok(frames)
}

/// Answers requests for stacks, on threads that never wait for the interpreter lock.
struct Answerer {
    link: Py<Link>,
    requests: Sender<Request>,
    dump: Mutex<Option<Dump>>,
}

impl Answerer {
    fn answer(&self, request: u64) {
        let (reply, read) = mpsc::channel();
        let _ = self.requests.send(reply);
        let stacks = read.recv_timeout(LOCK_PATIENCE).unwrap_or_else(|_| self.stacks_without_lock());
        let bytes = rmp_serde::to_vec(&stacks).expect("frames always serialise");
        self.link.get().endpoint.answer(request, Ok(Written::Bytes(bytes.into())));
    }

    fn stacks_without_lock(&self) -> Stacks {
        let running = |target: &Arc<Target>| Some((target.ticket()?, target.ident));
        let running: Vec<_> = self.link.get().targets.lock().iter().filter_map(running).collect();
        let mut threads = self.dump.lock().as_mut().and_then(|dump| dump.threads().ok()).unwrap_or_default();
        running.into_iter().filter_map(|(ticket, ident)| Some((ticket, threads.remove(&ident)?))).collect()
    }
}
