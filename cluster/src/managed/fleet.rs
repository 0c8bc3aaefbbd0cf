//! Keeps as many groups of workers as are wanted, through whatever starts them.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use tokio::{sync::watch, task::JoinSet, time::sleep};
use tokio_util::sync::{CancellationToken, DropGuard};
use whimbrel_client::raw::Core;

use super::{Group, Planner, Sizing, retire, survey};

/// After a failure to start, the pause doubles between these.
const BACK_OFF: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(300)];
/// How often to look while some group has yet to join.
const JOINING_INTERVAL: Duration = Duration::from_millis(200);
const PROBLEMS_KEPT: usize = 100;

/// What starts groups of workers.
pub trait Provider: Send + Sync + 'static {
    /// The slots of a group, or 0 if that is known only once one has joined.
    fn slots(&self) -> u64;

    /// Runs a group of this name until it ends, or is ended for `stop`. Either outcome says what
    /// became of it, in words that can stand alone.
    fn run(
        self: Arc<Self>,
        name: String,
        stop: CancellationToken,
    ) -> BoxFuture<'static, Result<String, String>>;
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    /// The names of the groups, each with whether it has joined.
    pub groups: Vec<(String, bool)>,
    /// The latest problems, and how many there have been.
    pub problems: VecDeque<String>,
    pub problem_count: usize,
    pub has_ended: bool,
}

/// The groups end when it is closed or dropped, or its scheduler is gone for good.
pub struct Fleet {
    sizing: watch::Sender<Sizing>,
    status: watch::Receiver<Status>,
    stop: CancellationToken,
    _stop_on_drop: DropGuard,
}

impl Fleet {
    /// Starts with no groups. They will be named `NAME-0`, `NAME-1` and so on.
    pub fn start(name: String, scheduler: Core, provider: impl Provider) -> Self {
        let (sizing, stop) = (watch::Sender::new(Sizing::fixed(0)), CancellationToken::new());
        let keeper = Keeper {
            name,
            scheduler,
            planner: Planner::with_slots(provider.slots()),
            provider: Arc::new(provider),
            sizing: sizing.clone(),
            status: watch::Sender::default(),
            stop: stop.clone(),
            members: Vec::new(),
            lives: JoinSet::new(),
            started: 0,
            back_off: None,
        };
        let status = keeper.status.subscribe();
        tokio::spawn(keeper.run());
        Self { sizing, status, _stop_on_drop: stop.clone().drop_guard(), stop }
    }

    pub fn resize(&self, sizing: Sizing) {
        self.sizing.send_replace(sizing);
    }

    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    /// The status, once `condition` holds or the fleet has ended.
    pub async fn status_when(&self, condition: impl Fn(&Status) -> bool) -> Status {
        let _ = self.status.clone().wait_for(|status| status.has_ended || condition(status)).await;
        self.status()
    }

    /// Ends every group, with no handing over, and waits until that is done.
    pub async fn close(&self) {
        self.stop.cancel();
        self.status_when(|_| false).await;
    }
}

struct Member {
    name: String,
    stop: CancellationToken,
    has_joined: bool,
}

struct Keeper {
    name: String,
    scheduler: Core,
    provider: Arc<dyn Provider>,
    planner: Planner,
    sizing: watch::Sender<Sizing>,
    status: watch::Sender<Status>,
    stop: CancellationToken,
    members: Vec<Member>,
    lives: JoinSet<(String, Result<String, String>)>,
    started: usize,
    /// The last pause and its end, from a failure to start until some group joins.
    back_off: Option<(Duration, Instant)>,
}

impl Keeper {
    async fn run(mut self) {
        let stop = self.stop.clone();
        let Some(Err(error)) = stop.run_until_cancelled(self.keep()).await else { return self.end().await };
        tracing::info!("ending the workers: {error}");
        self.end().await;
    }

    async fn end(&mut self) {
        self.stop.cancel();
        self.members.clear();
        while let Some(life) = self.lives.join_next().await {
            if let Ok((name, outcome)) = life {
                self.ended(&name, outcome);
            }
        }
        self.status.send_modify(|status| (status.groups, status.has_ended) = (Vec::new(), true));
    }

    async fn keep(&mut self) -> Result<(), whimbrel_client::Error> {
        let mut resized = self.sizing.subscribe();
        loop {
            let sizing = resized.borrow_and_update().clone();
            self.adjust(&sizing).await?;
            let groups = self.members.iter().map(|member| (member.name.clone(), member.has_joined));
            self.status.send_modify(|status| status.groups = groups.collect());
            let is_joining = self.members.iter().any(|member| !member.has_joined);
            let pause = if is_joining { sizing.interval.min(JOINING_INTERVAL) } else { sizing.interval };
            tokio::select! {
                () = sleep(pause) => {}
                _ = resized.changed() => {}
                Some(Ok((name, outcome))) = self.lives.join_next() => self.ended(&name, outcome),
            }
        }
    }

    async fn adjust(&mut self, sizing: &Sizing) -> Result<(), whimbrel_client::Error> {
        let (workers, demand) = survey(&self.scheduler).await?;
        let groups: Vec<_> = self.members.iter().map(|member| Group::named(&member.name, &workers)).collect();
        for (member, group) in self.members.iter_mut().zip(&groups) {
            if !group.workers.is_empty() && !std::mem::replace(&mut member.has_joined, true) {
                self.back_off = None;
            }
        }
        let plan = self.planner.plan(Instant::now(), sizing, &demand, &groups);
        for _ in 0..plan.start {
            // While starting fails, one group at a time finds out whether it still does.
            let is_trying = self.members.iter().any(|member| !member.has_joined);
            if self.back_off.is_some_and(|(_, until)| is_trying || Instant::now() < until) {
                break;
            }
            self.start_one();
        }
        if !plan.stop.is_empty() {
            let emptied = retire(&self.scheduler, &plan.stop).await?;
            self.members
                .extract_if(.., |member| emptied.contains(&member.name))
                .for_each(|gone| gone.stop.cancel());
        }
        Ok(())
    }

    fn start_one(&mut self) {
        let (name, stop) = (format!("{}-{}", self.name, self.started), self.stop.child_token());
        self.started += 1;
        self.members.push(Member { name: name.clone(), stop: stop.clone(), has_joined: false });
        let life = Arc::clone(&self.provider).run(name.clone(), stop);
        self.lives.spawn(async move { (name, life.await) });
    }

    fn ended(&mut self, name: &str, outcome: Result<String, String>) {
        let member = self.members.extract_if(.., |member| member.name == name).next();
        match (member.map(|member| member.has_joined), outcome) {
            (Some(false), Ok(how) | Err(how)) => {
                // Groups that were started together fail together, which is one failure.
                if self.back_off.is_none_or(|(_, until)| until <= Instant::now()) {
                    let pause = self.back_off.map_or(BACK_OFF[0], |(last, _)| BACK_OFF[1].min(2 * last));
                    self.back_off = Some((pause, Instant::now() + pause));
                }
                self.report(format!("workers did not start: {how}"));
            }
            (was_member, outcome) => {
                // As with Dask, only a cluster that adapts replaces a group that has run.
                self.sizing.send_if_modified(|sizing| {
                    let shrinks =
                        was_member.is_some() && !sizing.adapts && sizing.maximum > self.members.len();
                    if shrinks {
                        *sizing = Sizing::fixed(sizing.maximum - 1);
                    }
                    shrinks
                });
                outcome.err().into_iter().for_each(|how| self.report(how));
            }
        }
    }

    fn report(&self, problem: String) {
        self.status.send_modify(|status| {
            status.problem_count += 1;
            status.problems.push_back(problem);
            status.problems.drain(..status.problems.len().saturating_sub(PROBLEMS_KEPT));
        });
    }
}
