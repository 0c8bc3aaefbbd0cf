//! The thread that makes every call into UCX, for all the links of a process.
//!
//! Links to one peer share an endpoint, which lasts until it fails, and are told apart by tags. Each
//! link keeps the socket of its handshake, whose end is the end of the link.
//!
//! A send ends only when the peer takes the message. Small messages are taken ahead of the reader, up
//! to a window, and large ones when the reader says where they go. That is all the flow control.

use std::{
    collections::{HashMap, VecDeque},
    io,
    mem::MaybeUninit,
    net::{Shutdown, TcpStream},
    os::fd::OwnedFd,
    sync::{
        Arc, Once,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::{Mutex, RwLock};
use rustix::event::{
    EventfdFlags, Timespec,
    epoll::{self, EventData, EventFlags},
    eventfd,
};
use tokio::sync::{mpsc, oneshot};

use super::{
    Reach,
    library::Library,
    ucp::{Buffer, Endpoint, Message, Station, Transfer},
};

/// A larger message waits for the reader.
pub(super) const SMALL_BYTES: usize = 512 << 10;
/// How much is received ahead of one reader.
pub(super) const AHEAD_BYTES: usize = 2 << 20;

/// How long the rest of a message may take, after its link's socket has ended.
const LAST_BYTES_GRACE: Duration = Duration::from_secs(5);
/// UCX has no event for some steps of a transfer, such as room in a peer's queue.
const NAP_WHILE_TRANSFERRING: Duration = Duration::from_millis(20);
const NAP_WHILE_BUSY: Duration = Duration::from_millis(1);
const SPINS: u32 = 200;
/// No link has this tag.
const NOT_A_LINK: u64 = 0;

pub(super) type Done = oneshot::Sender<Result<Buffer, String>>;
pub(super) type Awaited = oneshot::Receiver<Result<Buffer, String>>;

/// What a link's reader gets, in order.
pub(super) enum Piece {
    Coming(Awaited),
    /// A large message of this length, which [`Order::Receive`] takes.
    Offered(usize),
}

/// What the thread is to do for one link. Where the link has ended, `Done` is dropped.
pub(super) enum Order {
    Open {
        pieces: mpsc::UnboundedSender<Piece>,
        ahead_bytes: Arc<AtomicUsize>,
    },
    Join {
        socket: TcpStream,
        peer: Vec<u8>,
        peer_tag: u64,
        done: Done,
    },
    Send(Buffer, Done),
    Receive(Buffer, Done),
    /// The reader has made room, or is gone.
    Resume,
    Close,
}

/// The way to the thread.
pub(super) struct Engine {
    pub address: Vec<u8>,
    inbox: Arc<Inbox>,
}

struct Inbox {
    orders: Mutex<Vec<(u64, Order)>>,
    bell: OwnedFd,
}

/// Held for reading by a thread that is inside UCX.
static RUNNING: RwLock<()> = RwLock::new(());

impl Engine {
    /// This process's engine for peers of that reach, started on first use. It blocks.
    pub(super) fn get(reach: Reach) -> Result<&'static Self, String> {
        // A forked child has none of its parent's threads.
        static STARTED: Mutex<Vec<((u32, Reach), &Engine)>> = Mutex::new(Vec::new());
        let (key, mut started) = ((std::process::id(), reach), STARTED.lock());
        if let Some((_, engine)) = started.iter().find(|(other, _)| *other == key) {
            return Ok(engine);
        }
        let engine = Box::leak(Box::new(Self::start(Library::get()?, reach)?));
        started.push((key, engine));
        Ok(engine)
    }

    fn start(library: &'static Library, reach: Reach) -> Result<Self, String> {
        // The library's destructors run after this, and must not meet a thread that is still inside it.
        extern "C" fn halt() {
            std::mem::forget(RUNNING.try_write_for(Duration::from_secs(1)));
        }
        static HALT_AT_EXIT: Once = Once::new();
        // SAFETY: `halt` only takes a lock.
        HALT_AT_EXIT.call_once(|| _ = unsafe { libc::atexit(halt) });

        let (report, started) = std::sync::mpsc::channel();
        let run = move || {
            let running = RUNNING.read();
            let thread = Station::open(library, reach)
                .and_then(|station| Thread::new(station).map_err(|error| error.to_string()));
            drop(running);
            let engine = |thread: &Thread| Self {
                address: thread.station.address().into(),
                inbox: thread.inbox.clone(),
            };
            let _ = report.send(thread.as_ref().map(engine).map_err(String::clone));
            thread.map(Thread::run)
        };
        std::thread::Builder::new().name("whimbrel-ucx".into()).spawn(run).map_err(|e| e.to_string())?;
        started.recv().map_err(|error| error.to_string())?
    }

    pub(super) fn order(&self, tag: u64, order: Order) {
        let mut orders = self.inbox.orders.lock();
        orders.push((tag, order));
        let is_first = orders.len() == 1;
        drop(orders);
        if is_first {
            // It fails only when the count is full, and then the thread wakes anyway.
            let _ = rustix::io::write(&self.inbox.bell, &1u64.to_ne_bytes());
        }
    }
}

struct Link {
    pieces: mpsc::UnboundedSender<Piece>,
    ahead_bytes: Arc<AtomicUsize>,
    /// Messages that the window holds back.
    waiting: VecDeque<Message>,
    offered: VecDeque<Message>,
    joined: Option<Joined>,
}

struct Joined {
    socket: TcpStream,
    peer: Vec<u8>,
    peer_tag: u64,
}

struct Flight {
    transfer: Transfer,
    tag: u64,
    is_send: bool,
    done: Option<Done>,
    give_up: Option<Instant>,
}

struct Thread {
    station: Station,
    inbox: Arc<Inbox>,
    epoll: OwnedFd,
    peers: HashMap<Vec<u8>, Endpoint>,
    links: HashMap<u64, Link>,
    flights: Vec<Flight>,
}

impl Thread {
    fn new(station: Station) -> io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        // Each write is an edge, so the count need never be read.
        epoll::add(&epoll, &bell, EventData::new_u64(NOT_A_LINK), EventFlags::IN | EventFlags::ET)?;
        epoll::add(&epoll, station.events(), EventData::new_u64(NOT_A_LINK), EventFlags::IN)?;
        let (inbox, (peers, links, flights)) =
            (Arc::new(Inbox { orders: Mutex::default(), bell }), Default::default());
        Ok(Self { station, inbox, epoll, peers, links, flights })
    }

    fn run(mut self) {
        let (mut ended, mut spins) = (Vec::new(), 0);
        loop {
            let running = RUNNING.read();
            let orders = std::mem::take(&mut *self.inbox.orders.lock());
            orders.into_iter().for_each(|(tag, order)| self.obey(tag, order));
            let moved = self.advance();
            ended.drain(..).for_each(|tag| self.end(tag));
            spins = if moved { 0 } else { spins + 1 };
            let nap = match !moved && self.station.arm() {
                true => {
                    self.flights.iter().any(|flight| flight.done.is_some()).then_some(NAP_WHILE_TRANSFERRING)
                }
                false => Some(if spins < SPINS { Duration::ZERO } else { NAP_WHILE_BUSY }),
            };
            drop(running);

            let (mut events, nap) =
                ([MaybeUninit::uninit(); 64], nap.and_then(|n| Timespec::try_from(n).ok()));
            if let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, nap.as_ref()) {
                ended.extend(events.iter().map(|event| event.data.u64()).filter(|tag| *tag != NOT_A_LINK));
            }
        }
    }

    fn obey(&mut self, tag: u64, order: Order) {
        match order {
            Order::Open { pieces, ahead_bytes } => {
                let (waiting, offered) = Default::default();
                self.links.insert(tag, Link { pieces, ahead_bytes, waiting, offered, joined: None });
            }
            Order::Join { socket, peer, peer_tag, done } => {
                let joined = self.join(tag, Joined { socket, peer, peer_tag });
                let _ = done.send(joined.map(|()| Buffer::Heap(Vec::new())));
            }
            Order::Send(buffer, done) => {
                if let Some(joined) = self.links.get(&tag).and_then(|link| link.joined.as_ref())
                    && let Some(endpoint) = self.peers.get(&joined.peer)
                {
                    let transfer = self.station.send(endpoint, joined.peer_tag, buffer);
                    self.flights.push(Flight { is_send: true, ..Flight::new(transfer, tag, Some(done)) });
                }
            }
            Order::Receive(buffer, done) => {
                if let Some(message) = self.links.get_mut(&tag).and_then(|link| link.offered.pop_front()) {
                    self.flights.push(Flight::new(self.station.receive(message, buffer), tag, Some(done)));
                }
            }
            Order::Resume => self.admit(tag),
            Order::Close => self.end(tag),
        }
    }

    fn join(&mut self, tag: u64, joined: Joined) -> Result<(), String> {
        if !self.peers.contains_key(&joined.peer) {
            self.peers.insert(joined.peer.clone(), self.station.connect(&joined.peer)?);
        }
        let link = self.links.get_mut(&tag).ok_or("the link has ended")?;
        epoll::add(&self.epoll, &joined.socket, EventData::new_u64(tag), EventFlags::IN | EventFlags::RDHUP)
            .map_err(|error| error.to_string())?;
        link.joined = Some(joined);
        Ok(())
    }

    /// Lets UCX work, and passes on what came of it. False if there was nothing to do.
    fn advance(&mut self) -> bool {
        let mut moved = self.station.progress();
        while let Some(message) = self.station.next_message() {
            moved = true;
            let tag = message.tag;
            match self.links.get_mut(&tag) {
                Some(link) => link.waiting.push_back(message),
                None => self.discard(message),
            }
            self.admit(tag);
        }
        let before = self.flights.len();
        self.flights.retain_mut(Flight::goes_on);
        for id in self.station.take_failed() {
            moved = true;
            self.lose_peer(id);
        }
        moved || self.flights.len() < before
    }

    /// Hands the reader what it has room for.
    fn admit(&mut self, tag: u64) {
        let Some(link) = self.links.get_mut(&tag) else { return };
        if link.pieces.is_closed() {
            let unread: Vec<_> = link.offered.drain(..).chain(link.waiting.drain(..)).collect();
            return unread.into_iter().for_each(|message| self.discard(message));
        }
        while link.ahead_bytes.load(SeqCst) < AHEAD_BYTES
            && let Some(message) = link.waiting.pop_front()
        {
            if message.len > SMALL_BYTES {
                let _ = link.pieces.send(Piece::Offered(message.len));
                link.offered.push_back(message);
                continue;
            }
            link.ahead_bytes.fetch_add(message.len, SeqCst);
            let (buffer, (done, awaited)) = (Buffer::Heap(vec![0; message.len]), oneshot::channel());
            let mut flight = Flight::new(self.station.receive(message, buffer), tag, Some(done));
            if flight.goes_on() {
                self.flights.push(flight);
            }
            let _ = link.pieces.send(Piece::Coming(awaited));
        }
    }

    fn discard(&mut self, message: Message) {
        self.flights.push(Flight::new(
            self.station.receive(message, Buffer::Heap(Vec::new())),
            NOT_A_LINK,
            None,
        ));
    }

    fn lose_peer(&mut self, id: usize) {
        let Some((peer, endpoint)) = self.peers.extract_if(|_, endpoint| endpoint.id() == id).next() else {
            return;
        };
        let leads_there = |link: &Link| link.joined.as_ref().is_some_and(|joined| joined.peer == peer);
        let tags: Vec<_> =
            self.links.iter().filter(|(_, link)| leads_there(link)).map(|(tag, _)| *tag).collect();
        tags.into_iter().for_each(|tag| self.end(tag));
        self.flights.push(Flight::new(self.station.close(endpoint), NOT_A_LINK, None));
    }

    fn end(&mut self, tag: u64) {
        let Some(link) = self.links.remove(&tag) else { return };
        if let Some(Joined { socket, .. }) = &link.joined {
            // A forked child may have the descriptor too, so closing it is not enough.
            let _ = epoll::delete(&self.epoll, socket);
            let _ = socket.shutdown(Shutdown::Both);
        }
        drop(link.pieces);
        link.offered.into_iter().chain(link.waiting).for_each(|message| self.discard(message));
        let now = Instant::now();
        for flight in self.flights.iter_mut().filter(|flight| flight.tag == tag) {
            flight.give_up = Some(now + LAST_BYTES_GRACE);
            flight.done.take_if(|_| flight.is_send);
        }
    }
}

impl Flight {
    fn new(transfer: Transfer, tag: u64, done: Option<Done>) -> Self {
        Self { transfer, tag, is_send: false, done, give_up: None }
    }

    /// Reports the transfer's end, if that has come.
    fn goes_on(&mut self) -> bool {
        let Some(outcome) = self.transfer.outcome() else {
            self.done.take_if(|_| self.give_up.is_some_and(|then| then <= Instant::now()));
            return true;
        };
        if let Some(done) = self.done.take() {
            let _ = done.send(outcome);
        }
        false
    }
}
