//! Starting a scheduler on the ambient tokio runtime, and the handle to it.

use tokio::sync::mpsc;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};
use whimbrel_protocol::{Address, ClusterId, Dialer, Listener, SchedulerFile};

use crate::{
    Config, Error,
    archive::Archive,
    dashboard::Dashboard,
    driver::{Driver, Inbox},
    executor::Executor,
    journal::Journal,
    links::Links,
    machine::Machine,
    watch::{Watch, thread::WatchThread, unix_time},
};

/// Frames that have been read and not yet handled. A full inbox stops the links from reading.
const INBOX_FRAMES: usize = 64;

/// A running scheduler. It ends when dropped.
pub struct Scheduler {
    address: Address,
    inproc_address: Address,
    dashboard_link: Option<String>,
    stop: CancellationToken,
    tasks: TaskTracker,
    _stop_on_drop: DropGuard,
}

impl Scheduler {
    pub async fn start(config: Config) -> Result<Self, Error> {
        config.secret.allows(&config.address)?;
        let mut machine = Machine::new(config.settings(), ClusterId::random());
        // The failures that the journal tells of are counted too.
        machine.take_sightings(unix_time());
        let mut journal = None;
        if let Some(folder) = config.state_dir.clone() {
            let open = move || Journal::open(&folder, &mut machine).map(|journal| (Some(journal), machine));
            (journal, machine) = tokio::task::spawn_blocking(open).await.map_err(std::io::Error::from)??;
        }
        machine.set_own_log(|| whimbrel_protocol::logbook::read(whimbrel_protocol::WorkerId::SCHEDULER));
        let listener = Listener::bind(&config.address).await?;
        let inproc = Listener::bind(&Address::fresh_inproc()).await?;
        let (address, inproc_address) = (listener.address().dialable()?, inproc.address().clone());

        let (stop, tasks) = (CancellationToken::new(), TaskTracker::new());
        let stop_on_drop = stop.clone().drop_guard();
        let (sender, inputs) = mpsc::channel(INBOX_FRAMES);
        let inbox = Inbox(sender);
        let mut dashboard = None;
        if let Some(at) = &config.dashboard_address {
            let token = config.secret.derive_token(&format!("dashboard {}", machine.cluster()));
            let bound = dashboard.insert(Dashboard::bind(at, &config.dashboard_prefix, token).await?);
            machine.set_dashboard_link(bound.link.clone());
        }
        let dashboard_link = dashboard.as_ref().map(|dashboard| dashboard.link.clone());
        if let Some(path) = &config.scheduler_file {
            SchedulerFile { address: address.to_string(), dashboard_link: dashboard_link.clone() }
                .write(path)?;
        }
        let executor = Executor::new(&config, address.clone());
        let links = Links::new(config.secret, executor, inbox, stop.clone(), tasks.clone());
        tasks.spawn(links.clone().accept(listener));
        tasks.spawn(links.clone().accept(inproc));
        let dialer = Dialer::new(inproc_address.clone(), machine.cluster(), links.secret().clone());
        let archive = Archive::new(config.state_dir.clone(), &machine, dialer, links.clone());
        machine.take_sightings(unix_time());
        let watch = Watch::new(links.inbox().clone(), links.secret().clone(), address.to_string());
        let watch = WatchThread::start(watch, dashboard, config.state_dir.clone())?;
        let driver = Driver::new(machine, journal, archive, links, watch)?.run(inputs, stop.clone());
        let own_address = address.clone();
        tasks.spawn(async move {
            driver.await;
            // A scheduler that started since may have written its own address there.
            if let Some(path) = config.scheduler_file
                && SchedulerFile::read(&path).is_ok_and(|found| found == Some(own_address))
            {
                let _ = std::fs::remove_file(path);
            }
        });
        tasks.close();
        Ok(Self { address, inproc_address, dashboard_link, stop, tasks, _stop_on_drop: stop_on_drop })
    }

    /// Where workers and clients can dial it.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// A quicker address, for workers and clients in the same process.
    pub fn inproc_address(&self) -> &Address {
        &self.inproc_address
    }

    /// The best address for workers and clients in the same process.
    pub fn local_address(&self) -> &Address {
        if self.address.excludes_short_cuts() { &self.address } else { &self.inproc_address }
    }

    /// The dashboard's URL, with its token.
    pub fn dashboard_link(&self) -> Option<&str> {
        self.dashboard_link.as_deref()
    }

    /// Ends the scheduler. Without a state directory that ends its workers and clients too; with
    /// one, they wait for it to come back.
    pub async fn close(&self) {
        self.stop.cancel();
        self.closed().await;
    }

    /// Waits until it has ended, and has given up its ports and its state directory.
    pub fn closed(&self) -> impl Future<Output = ()> + Send + use<> {
        let tasks = self.tasks.clone();
        async move { tasks.wait().await }
    }
}
