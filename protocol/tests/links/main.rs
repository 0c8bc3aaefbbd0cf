//! Every transport keeps the same promises, and the handshake keeps strangers out.

mod messages;
mod tls;

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use whimbrel_protocol::{
    Address, Blob, Error, Lease, Link, Listener, PROTOCOL_VERSION, Secret, Segment, comm,
};

fn secret() -> Secret {
    Secret::new("ours")
}

/// Outside CI, a machine without UCX leaves that one out.
fn every_transport() -> Vec<Address> {
    let is_wanted = |scheme: &&str| match comm::get_backend(scheme) {
        Err(error) if std::env::var_os("CI").is_none() => {
            eprintln!("skipped: {error}");
            false
        }
        _ => true,
    };
    let with_ports = ["tcp", "tls", "ucx"].into_iter().filter(is_wanted);
    let with_ports = with_ports.map(|scheme| Address::with_port(scheme, "127.0.0.1", 0).unwrap());
    with_ports.chain([Address::fresh_unix(), Address::fresh_inproc()]).collect()
}

async fn dial(address: &Address, theirs: &Secret) -> (Result<Link, Error>, Result<Link, Error>) {
    let listener = Listener::bind(address).await.unwrap();
    tokio::join!(Link::connect(listener.address(), theirs), async {
        listener.accept().await.authenticate(&secret()).await
    })
}

async fn pair(address: &Address) -> (Link, Link) {
    let (dialler, listener) = dial(address, &secret()).await;
    (dialler.unwrap(), listener.unwrap())
}

#[tokio::test]
async fn frames_and_raw_bytes_arrive_in_order_on_every_transport() {
    let blobs: Vec<Blob> = [0, 30, 31, 16 * 1024, 3 << 20]
        .map(|len| (0..len).map(|i| i as u8).collect::<Vec<_>>().into())
        .into();
    for address in every_transport() {
        let (mut ours, mut theirs) = pair(&address).await;
        let send = async {
            ours.writer.send(&blobs).await.unwrap();
            ours.writer.write_raw(b"raw").await.unwrap();
            ours.writer.hand_over(vec![1u32, 2]).await.unwrap();
            ours.writer.send(&"last").await.unwrap();
            drop(ours);
        };
        let receive = async {
            assert_eq!(theirs.reader.recv::<Vec<Blob>>().await.unwrap(), blobs);
            assert_eq!(theirs.reader.read_bytes(3).await.unwrap(), "raw");
            assert_eq!(theirs.reader.recv::<Vec<u32>>().await.unwrap(), [1, 2]);
            assert_eq!(theirs.reader.recv::<String>().await.unwrap(), "last");
            assert!(matches!(theirs.reader.recv::<String>().await, Err(Error::Closed)));
        };
        tokio::join!(send, receive);
    }
}

#[tokio::test]
async fn a_wrong_secret_fails_at_both_ends_on_every_transport() {
    for address in every_transport() {
        let ends = dial(&address, &Secret::new("theirs")).await;
        assert!(matches!(ends, (Err(Error::WrongSecret(_)), Err(Error::WrongSecret(_)))));
    }
}

#[tokio::test]
async fn an_address_is_in_use_only_while_its_listener_lives() {
    let folder = tempfile::tempdir().unwrap();
    for address in every_transport().into_iter().chain([Address::Unix(folder.path().join("socket"))]) {
        let listener = Listener::bind(&address).await.unwrap();
        let bound = listener.address().clone();
        assert!(matches!(Listener::bind(&bound).await, Err(Error::AddressInUse(_))));
        drop(listener);
        let error = Link::connect(&bound, &secret()).await.err().unwrap();
        assert!(matches!(error, Error::NothingAnswers { .. }) && error.hint().is_some(), "{error}");
        Listener::bind(&bound).await.unwrap();
    }
}

#[tokio::test]
async fn the_socket_file_of_a_killed_listener_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
    assert!(path.exists());
    pair(&Address::Unix(path)).await;
}

/// What dialling gives when the other end sends these bytes.
async fn dial_one_who_says(bytes: &[u8]) -> Error {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, secret) = (listener.local_addr().unwrap().into(), secret());
    let answer = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        socket.write_all(bytes).await.unwrap();
        socket
    };
    tokio::join!(Link::connect(&address, &secret), answer).0.err().unwrap()
}

#[tokio::test]
async fn a_dialler_names_what_is_wrong_with_the_other_end() {
    assert!(matches!(dial_one_who_says(b"HTTP/1.1 400 Bad Request").await, Error::NotWhimbrel(_)));
    let greeting = |version: u16| [&b"WHIMBREL"[..], &version.to_le_bytes(), &[7; 64]].concat();
    assert!(matches!(dial_one_who_says(&greeting(999)).await, Error::WrongVersion { theirs: 999, .. }));
    assert!(matches!(dial_one_who_says(&greeting(PROTOCOL_VERSION)).await, Error::WrongSecret(_)));
}

#[tokio::test]
async fn a_stranger_gets_nothing_that_depends_on_the_secret() {
    let listener = Listener::bind(&Address::tcp("127.0.0.1", 0)).await.unwrap();
    let Address::Tcp { port, .. } = *listener.address() else { unreachable!() };
    let mut stranger = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    stranger
        .write_all(&[&b"WHIMBREL"[..], &PROTOCOL_VERSION.to_le_bytes(), &[1; 64]].concat())
        .await
        .unwrap();
    assert!(listener.accept().await.authenticate(&secret()).await.is_err());
    let mut heard = Vec::new();
    stranger.read_to_end(&mut heard).await.unwrap();
    assert_eq!(heard[42..], [0; 32]);
}

#[tokio::test]
async fn silence_ends_a_read_that_has_patience() {
    let (_ours, mut theirs) = pair(&Address::fresh_inproc()).await;
    theirs.reader.set_patience(Some(Duration::from_millis(1)));
    assert!(matches!(theirs.reader.recv::<u8>().await, Err(Error::Silent(_))));
}

#[tokio::test]
async fn a_segment_is_leased_until_the_last_mapping_of_a_passed_descriptor_is_gone() {
    let (mut ours, mut theirs) = pair(&Address::fresh_unix()).await;
    let segment = Segment::create().unwrap();
    segment.write_at(b"stored", 0).unwrap();
    assert!(!segment.is_leased());
    ours.writer.send_with_descriptors(&6, vec![segment.lease(6).unwrap().into()]).await.unwrap();
    assert!(segment.is_leased(), "a descriptor in flight holds its lease");

    let size_bytes = theirs.reader.recv().await.unwrap();
    let lease = Lease::received(theirs.reader.take_descriptor().unwrap(), size_bytes).unwrap();
    let mut mapping = lease.map().unwrap();
    mapping[0] = b'S';
    assert_eq!((&*mapping, &*lease.map().unwrap()), (&b"Stored"[..], &b"stored"[..]));
    drop(lease);
    assert!(segment.is_leased());
    drop(mapping);
    assert!(!segment.is_leased());
}

#[test]
fn addresses_read_as_people_type_them() {
    for (typed, clean) in [
        (" 127.0.0.1:8786\n", "tcp://127.0.0.1:8786"),
        ("TCP://node-1:1/", "tcp://node-1:1"),
        ("tcp://[::1]:0", "tcp://[::1]:0"),
        ("TLS://[::1]:1", "tls://[::1]:1"),
        ("ucx://:1", "ucx://0.0.0.0:1"),
        ("unix:///run/a b", "unix:///run/a b"),
    ] {
        assert_eq!(typed.parse::<Address>().unwrap().to_string(), clean);
    }
    for (typed, reason) in
        [("node", "no port"), ("node:http", "not a number"), ("::1:80", "brackets"), ("ftp://a:1", "ftp://")]
    {
        assert!(typed.parse::<Address>().unwrap_err().to_string().contains(reason), "{typed}");
    }
}
