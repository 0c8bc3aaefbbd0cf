//! A scheduler, workers and a client as separate processes, on real sockets.

mod bad_input;
mod daemons;
mod durable;
mod gangs;
mod links;
mod proxy;
mod stopping;
mod typed;
mod workers;
