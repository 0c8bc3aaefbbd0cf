//! The task that listens to one executor for its whole life.
//!
//! A wake-up costs more than a small task. So while reports keep coming the driver reads them on a
//! timer, and the executor rings only when waiting would leave a slot idle. When a tick finds nothing
//! the driver sleeps, and the next report of any kind rings.

use std::{os::fd::OwnedFd, pin::pin, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use rustix::net::{Shutdown, shutdown};
use tokio::{
    io::Interest,
    time::{Instant, sleep},
};

use super::{
    Ending, Life, Shared,
    ledger::{Ledger, News},
    life::hung_up,
    pipes::Pipes,
};
use crate::{
    executor::{Event, Host},
    process::socket::{Outbox, Watched, watch},
};

/// The longest that a report waits.
const TICK: Duration = Duration::from_millis(4);
/// How long an executor that is closing may take over its exit handlers.
const CLOSE_GRACE: Duration = Duration::from_millis(500);

pub(super) async fn drive(shared: Arc<Shared>, host: Host, bell: Watched, mut pipes: Pipes, mut life: Life) {
    let Some(control) = shared.with_ledger(|ledger| ledger.control.socket().clone()) else { return };
    let cause = tokio::select! {
        biased;
        cause = listen(&shared, &host, &bell, &mut pipes) => cause,
        cause = life.ended(&control) => cause,
    };
    life.end().await;

    let Some(mut ledger) = shared.state.lock().ledger.take() else { return };
    let mut news = News::default();
    let started = ledger.close(&mut news);
    let (rooms, work) = (std::mem::take(&mut ledger.rooms), ledger.work.socket().clone());
    let _ = shutdown(&control, Shutdown::Both);
    drop(ledger);
    let mut chunks = pipes.read();
    Pipes::attribute(&mut chunks, &started, &mut news.events);
    pipes.relay(chunks).await;
    news.events.push(Event::Died { cause, started });
    host.report(news.events);

    // An abandoned thread may still be writing to its room, which must not be reused before it ends.
    if matches!(life, Life::Threads) && !rooms.is_empty() {
        hung_up(&work).await;
    }
}

/// Returns when the executor is to be ended, with the reason.
async fn listen(shared: &Shared, host: &Host, bell: &Watched, pipes: &mut Pipes) -> String {
    let mut rooms = FuturesUnordered::new();
    let mut tick = pin!(sleep(TICK));
    let mut grace = pin!(sleep(Duration::ZERO));
    let mut woken = pin!(shared.wake.notified());
    let (mut closing, mut ticking, mut ticked) = (false, true, false);
    let mut draining = false;
    loop {
        let (mut news, mut chunks, hushed) = (News::default(), Vec::new(), host.is_hushed());
        let (read, full) = {
            let state = &mut *shared.state.lock();
            let (Some(ledger), false) = (&mut state.ledger, state.ending == Some(Ending::Now)) else {
                return "was killed by its worker".into();
            };
            if state.ending.is_some() && !std::mem::replace(&mut closing, true) {
                grace.as_mut().reset(Instant::now() + CLOSE_GRACE);
            }
            ledger.region.set_hushed(hushed);
            if draining {
                ledger.region.count_drain();
                chunks = pipes.read();
            }
            let mut read = ledger.read(&mut news);
            if !chunks.is_empty() {
                Pipes::attribute(&mut chunks, &ledger.running(), &mut news.events);
            }
            if ticked && !news.any && !state.active {
                ledger.region.set_asleep(true);
                state.asleep = true;
                read = read.and_then(|()| ledger.read(&mut news));
            }
            let full = flush(ledger);
            if news.any {
                state.stir();
            }
            state.active &= !ticked;
            if !state.asleep && (ticked || !ticking || news.any) {
                tick.as_mut().reset(Instant::now() + TICK);
            }
            ticking = !state.asleep;
            (read, full)
        };
        if !news.events.is_empty() {
            host.report(news.events);
        }
        if std::mem::take(&mut draining) {
            pipes.relay(chunks).await;
            shared.with_ledger(|ledger| ledger.region.count_drain());
        }
        if let Err(error) = read {
            return format!("wrote over its link to the worker ({error})");
        }
        rooms.extend(news.needs.into_iter().map(|(room, size)| async move { (room, host.room(size).await) }));

        ticked = false;
        tokio::select! {
            biased;
            () = &mut grace, if closing => return "was killed by its worker".into(),
            Some((number, room)) = rooms.next() => drop(shared.with_ledger(|ledger| ledger.grant(number, room))),
            () = pipes.written(), if !hushed => draining = true,
            () = async { sleep(TICK).await }, if hushed => {}
            // Each ring is an edge, so the count need never be read.
            Ok(mut ready) = bell.readable() => ready.clear_ready(),
            () = &mut woken => woken.set(shared.wake.notified()),
            () = &mut tick, if ticking => ticked = true,
            () = writable(&full[0]) => {}
            () = writable(&full[1]) => {}
        }
    }
}

/// Returns the sockets that did not take everything.
fn flush(ledger: &mut Ledger) -> [Option<Arc<OwnedFd>>; 2] {
    [&mut ledger.work, &mut ledger.control].map(|outbox: &mut Outbox| {
        outbox.flush();
        (!outbox.is_empty()).then(|| outbox.socket().clone())
    })
}

/// A socket is watched only while it is full: otherwise each read by the executor would wake us.
async fn writable(socket: &Option<Arc<OwnedFd>>) {
    let Some(socket) = socket else { return std::future::pending().await };
    match watch(socket.clone(), Interest::WRITABLE) {
        Ok(socket) => drop(socket.writable().await),
        Err(_) => sleep(TICK).await,
    }
}
