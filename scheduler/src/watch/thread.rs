//! The thread that keeps the history, answers clients, serves the dashboard and saves the trace.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    sync::mpsc,
    time::{sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;
use whimbrel_protocol::{ClientNumber, RequestId};

use super::{Watch, trace};
use crate::{Error, dashboard::Dashboard};

const VIEW_EVERY: Duration = Duration::from_millis(250);
/// While it finds many sightings, they are digested this often between views, so that they take little memory.
const DIGEST_EVERY: Duration = Duration::from_millis(25);
const MANY_SIGHTINGS: usize = 256;
/// The trace is saved at most this often, and for at most a hundredth of the time.
const SAVE_EVERY: Duration = Duration::from_secs(2);
const WAITING_QUESTIONS: usize = 1024;

type Question = (ClientNumber, RequestId, String);

pub(crate) struct WatchThread {
    questions: mpsc::Sender<Question>,
    ended: CancellationToken,
    close: CancellationToken,
}

impl WatchThread {
    pub(crate) fn start(
        watch: Watch,
        dashboard: Option<Dashboard>,
        state_dir: Option<PathBuf>,
    ) -> io::Result<Self> {
        let (questions, asked) = mpsc::channel(WAITING_QUESTIONS);
        let (close, ended) = (CancellationToken::new(), CancellationToken::new());
        let (closing, end_on_drop) = (close.clone(), ended.clone().drop_guard());
        std::thread::Builder::new().name("whimbrel-watch".into()).spawn(move || {
            let _end_on_drop = end_on_drop;
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime.block_on(run(watch, dashboard, state_dir, asked, closing)),
                Err(error) => tracing::error!(%error, "there is no dashboard, and no history"),
            }
        })?;
        Ok(Self { questions, ended, close })
    }

    /// Says whether there was room for the question.
    pub(crate) fn ask(&self, client: ClientNumber, id: RequestId, target: String) -> bool {
        self.questions.try_send((client, id, target)).is_ok()
    }

    /// The machine must go on answering until this ends, for the last trace.
    pub(crate) fn finish(&self) -> impl Future<Output = ()> + use<> {
        self.close.cancel();
        self.ended.clone().cancelled_owned()
    }
}

impl Drop for WatchThread {
    fn drop(&mut self) {
        self.close.cancel();
    }
}

async fn run(
    mut watch: Watch,
    dashboard: Option<Dashboard>,
    state_dir: Option<PathBuf>,
    mut asked: mpsc::Receiver<Question>,
    close: CancellationToken,
) {
    match state_dir.as_deref().map(trace::read) {
        Some(Ok(trace)) => trace::inherit(watch.history.get_mut(), trace),
        Some(Err(Error::NoTrace(_))) | None => {}
        Some(Err(error)) => tracing::warn!("the task stream starts afresh: {error}"),
    }
    let watch = Arc::new(watch);
    if let Some(dashboard) = dashboard {
        tokio::spawn(close.clone().run_until_cancelled_owned(dashboard.serve(watch.clone())));
    }
    let asked_watch = watch.clone();
    tokio::spawn(async move {
        while let Some((client, id, target)) = asked.recv().await {
            let answer = asked_watch.inspect(&target).await.map_err(|refusal| refusal.1);
            let _ = asked_watch.ask(move |machine| machine.answer_inspection(client, id, answer)).await;
        }
    });
    let (mut saved, mut next_save) = (None, Instant::now());
    loop {
        let closing = keep_up(&watch, &close).await.is_none();
        let Ok(view) = watch.view().await else { return };
        let (history, survey) = (&view.history, &view.survey);
        // A scheduler that has done nothing leaves the trace of the last as it is.
        let worked = history.attempts > 0 || history.running().next().is_some();
        let running_since = history.running().next().map(|_| survey.now_us);
        let standing = Some((history.attempts, survey.failed, running_since));
        drop(view);
        if let Some(folder) = &state_dir
            && (worked && saved != standing)
            && (closing || Instant::now() >= next_save)
        {
            let began = Instant::now();
            save(&watch, folder).await;
            (saved, next_save) = (standing, began + SAVE_EVERY.max(100 * began.elapsed()));
        }
        if closing {
            return;
        }
    }
}

/// Returns when the next view is due, or with `None` on closing.
async fn keep_up(watch: &Watch, close: &CancellationToken) -> Option<()> {
    let due = Instant::now() + VIEW_EVERY;
    loop {
        close.run_until_cancelled(sleep(DIGEST_EVERY)).await?;
        if Instant::now() >= due || !watch.digest().await.is_ok_and(|count| count >= MANY_SIGHTINGS) {
            return close.run_until_cancelled(sleep_until(due.into())).await;
        }
    }
}

async fn save(watch: &Watch, folder: &Path) {
    if let Ok(trace) = watch.trace().await
        && let Err(error) = trace::write(folder, &trace)
    {
        tracing::debug!(%error, "cannot save the trace");
    }
}
