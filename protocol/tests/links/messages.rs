//! `comm` and lent segments, on every transport.

use tokio::task::JoinSet;
use whimbrel_protocol::{
    Address, Error, Segment,
    comm::{self, Server},
};

use super::{every_transport, pair, secret};

async fn echo(address: &Address) -> Server {
    let serve = |comm: comm::Comm| async move {
        while let Ok(message) = comm.read_bytes().await {
            comm.write_bytes(&[message.as_ref()]).await.unwrap();
        }
    };
    comm::listen(address, &secret(), serve).await.unwrap()
}

fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = (0..=250).collect::<Vec<u8>>().repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

#[tokio::test]
async fn many_clients_at_once_each_get_their_own_answers() {
    for address in every_transport() {
        let (server, mut clients) = (echo(&address).await, JoinSet::new());
        for number in 0..20 {
            let address = server.contact_address().clone();
            clients.spawn(async move {
                let comm = comm::connect(&address, &secret()).await.unwrap();
                assert_eq!(
                    (comm.peer_address(), comm.local_address().scheme()),
                    (&address, address.scheme())
                );
                for round in 0..5 {
                    comm.write(&(number, round)).await.unwrap();
                }
                for round in 0..5 {
                    assert_eq!(comm.read::<(u32, u32)>().await.unwrap(), (number, round));
                }
            });
        }
        clients.join_all().await;
    }
}

#[tokio::test]
async fn closing_ends_a_read_here_and_a_stopped_server_frees_its_address() {
    for address in every_transport() {
        let server = echo(&address).await;
        let bound = server.listen_address().clone();
        assert_eq!(server.get_host_port().is_some(), comm::get_backend(bound.scheme()).unwrap().has_ports);
        let comm = comm::connect(&bound, &secret()).await.unwrap();
        server.stop().await;
        echo(&bound).await;

        comm.write("still open").await.unwrap();
        assert_eq!(comm.read::<String>().await.unwrap(), "still open");
        assert!(!comm.closed());
        let (read, ()) = tokio::join!(biased; comm.read::<u8>(), comm.close());
        assert!(matches!((read, comm.write(&1).await), (Err(Error::Closed), Err(Error::Closed))));
        assert!(comm.closed());
    }
}

#[tokio::test]
async fn dropping_the_writer_ends_one_direction_only() {
    for address in every_transport() {
        let (mut ours, mut theirs) = pair(&address).await;
        drop(ours.writer);
        assert!(matches!(theirs.reader.recv::<u8>().await, Err(Error::Closed)), "{address}");
        theirs.writer.send(&7).await.unwrap();
        assert_eq!(ours.reader.recv::<u8>().await.unwrap(), 7);
    }
}

#[tokio::test]
async fn a_writer_is_held_back_by_its_reader_and_let_go_when_that_is_gone() {
    let mebibyte = vec![0; 1 << 20];
    for address in every_transport() {
        let (mut ours, theirs) = pair(&address).await;
        let mut sent = 0;
        let mut writing = Box::pin(async {
            while ours.writer.write_raw(&mebibyte).await.is_ok() {
                sent += 1;
                assert!(sent < 100, "{address} buffers without limit");
            }
        });
        assert!(tokio::time::timeout(std::time::Duration::from_millis(100), &mut writing).await.is_err());
        drop(theirs);
        writing.await;
    }
}

#[tokio::test]
async fn a_segment_arrives_whole_whichever_end_goes_without_a_buffer() {
    let (value, source) = (pattern((17 << 20) + 5), Segment::create().unwrap());
    source.write_at(&value, 0).unwrap();
    let size_bytes = value.len() as u64;
    let lease = source.lease(size_bytes).unwrap();
    for address in every_transport().into_iter().filter(|address| ["tcp", "ucx"].contains(&address.scheme()))
    {
        let (mut ours, mut theirs) = pair(&address).await;
        for (lends, fills) in [(true, true), (true, false), (false, true)] {
            let send = async {
                ours.writer.send(&size_bytes).await.unwrap();
                match lends {
                    true => assert!(ours.writer.try_lend(&lease).await.unwrap()),
                    false => ours.writer.write_raw(&value).await.unwrap(),
                }
                ours.writer.send("after").await.unwrap();
            };
            let receive = async {
                assert_eq!(theirs.reader.recv::<u64>().await.unwrap(), size_bytes);
                if fills {
                    let target = Segment::create().unwrap();
                    target.resize(size_bytes).unwrap();
                    assert!(theirs.reader.try_read_into(&target, size_bytes).await.unwrap());
                    assert!(!target.is_leased());
                    assert!(*target.lease(size_bytes).unwrap().map().unwrap() == value);
                } else {
                    assert!(theirs.reader.read_bytes(value.len()).await.unwrap() == value);
                }
                assert_eq!(theirs.reader.recv::<String>().await.unwrap(), "after");
            };
            tokio::join!(send, receive);
        }
    }
}
