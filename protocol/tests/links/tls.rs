//! Who gets a `tls://` link, and what the others are told.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, date_time_ymd};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use whimbrel_protocol::{Address, Certificates, Error, Link, Listener, Pem, Secret};

use super::{every_transport, secret};

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// A member with a secret of its own, who trusts `trusted`.
    fn member(&self, trusted: &Self, until_year: i32) -> Secret {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        params.distinguished_name.push(rcgen::DnType::CommonName, "member");
        params.not_after = date_time_ymd(until_year, 1, 1);
        let chain = params.signed_by(&key, &self.0).unwrap().pem();
        with(&trusted.0.pem(), &chain, &key.serialize_pem()).unwrap()
    }
}

fn with(authority: &str, chain: &str, key: &str) -> Result<Secret, Error> {
    let certificates = Certificates::new(Pem::new(authority), Pem::new(chain), Some(Pem::new(key)))?;
    Ok(Secret::new(key).with_certificates(certificates).requiring_encryption())
}

fn tls() -> Address {
    "tls://127.0.0.1:0".parse().unwrap()
}

async fn meet(dialler: &Secret, listener: &Secret) -> (Result<Link, Error>, Result<Link, Error>) {
    let port = Listener::bind(&tls()).await.unwrap();
    tokio::join!(Link::connect(port.address(), dialler), async {
        port.accept().await.authenticate(listener).await
    })
}

/// What the dialler is told, once both ends have failed.
async fn refusal(dialler: &Secret, listener: &Secret) -> String {
    let (Err(error), Err(_)) = meet(dialler, listener).await else { panic!("one end took the link") };
    assert!(!error.is_transient() && error.hint().is_some(), "{error}");
    error.to_string()
}

#[tokio::test]
async fn certificates_of_one_authority_stand_in_for_the_secret() {
    let ours = Authority::new();
    assert!(matches!(meet(&ours.member(&ours, 4000), &ours.member(&ours, 4000)).await, (Ok(_), Ok(_))));
}

#[tokio::test]
async fn one_certificate_may_be_its_own_authority() {
    let own = Authority::new();
    let member = with(&own.0.pem(), &own.0.pem(), &own.0.key().serialize_pem()).unwrap();
    assert!(matches!(meet(&member, &member).await, (Ok(_), Ok(_))));

    let other = Authority::new();
    let stranger = with(&own.0.pem(), &other.0.pem(), &other.0.key().serialize_pem()).unwrap();
    assert!(refusal(&stranger, &member).await.contains("authority"));
}

#[tokio::test]
async fn an_expired_certificate_is_refused_at_either_end() {
    let ours = Authority::new();
    let (good, expired) = (ours.member(&ours, 4000), ours.member(&ours, 2001));
    assert!(refusal(&good, &expired).await.contains("its certificate has expired"));
    assert!(refusal(&expired, &good).await.contains("our certificate, which has expired"));
}

#[tokio::test]
async fn a_foreign_authority_is_refused_at_either_end() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    let (good, foreign) = (ours.member(&ours, 4000), theirs.member(&ours, 4000));
    assert!(refusal(&good, &foreign).await.contains("from an unknown authority"));
    assert!(refusal(&foreign, &good).await.contains("whose authority it does not know"));
}

#[tokio::test]
async fn certificates_at_one_end_only_are_refused() {
    let ours = Authority::new();
    assert!(refusal(&secret(), &ours.member(&ours, 4000)).await.contains("wants a certificate"));
    assert!(refusal(&ours.member(&ours, 4000), &secret()).await.contains("unknown authority"));
}

#[tokio::test]
async fn who_requires_encryption_neither_dials_nor_takes_a_plain_link() {
    let (port, strict) =
        (Listener::bind(&Address::tcp("127.0.0.1", 0)).await.unwrap(), secret().requiring_encryption());
    assert!(matches!(Link::connect(port.address(), &strict).await, Err(Error::Unencrypted(_))));
    let lax = secret();
    let ends = tokio::join!(Link::connect(port.address(), &lax), async {
        port.accept().await.authenticate(&strict).await
    });
    assert!(matches!(ends, (Err(_), Err(Error::Unencrypted(_)))));
}

#[tokio::test]
async fn a_port_that_is_dialled_with_another_scheme_says_so() {
    let with_ports: Vec<_> =
        every_transport().into_iter().filter(|address| address.port().is_some()).collect();
    for (ours, theirs) in with_ports.iter().flat_map(|a| with_ports.iter().map(move |b| (a, b))) {
        let (port, secret) = (Listener::bind(theirs).await.unwrap(), secret());
        let dialled = ours.at("127.0.0.1", port.address().port().unwrap());
        let (link, _) = tokio::join!(Link::connect(&dialled, &secret), async {
            port.accept().await.authenticate(&secret).await
        });
        assert_eq!(matches!(link, Err(Error::WrongTransport { .. })), ours != theirs, "{ours} to {theirs}");
    }
}

#[tokio::test]
async fn a_relay_sees_nothing_of_what_is_sent() {
    let (port, relay) =
        (Listener::bind(&tls()).await.unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (dialled, secret) = (tls().at("127.0.0.1", relay.local_addr().unwrap().port()), secret());
    let relaying = async {
        let (mut from, mut back) = relay.accept().await.unwrap().0.into_split();
        let far = TcpStream::connect(("127.0.0.1", port.address().port().unwrap())).await.unwrap();
        let ((mut answers, mut to), mut seen) = (far.into_split(), Vec::new());
        tokio::spawn(async move { tokio::io::copy(&mut answers, &mut back).await });
        while let count @ 1.. = from.read_buf(&mut seen).await.unwrap() {
            to.write_all(&seen[seen.len() - count..]).await.unwrap();
        }
        seen
    };
    let (seen, (), heard) = tokio::join!(
        relaying,
        async {
            Link::connect(&dialled, &secret).await.unwrap().writer.send("a private text").await.unwrap()
        },
        async {
            port.accept().await.authenticate(&secret).await.unwrap().reader.recv::<String>().await.unwrap()
        },
    );
    assert_eq!(heard, "a private text");
    assert!(!String::from_utf8_lossy(&seen).contains("private"));
}

#[test]
fn files_read_as_people_save_them_and_a_wrong_one_is_named() {
    let ((chain, key), (_, other_key)) =
        (Certificates::generate().unwrap(), Certificates::generate().unwrap());
    let saved = format!("\u{feff}{}", format!("{key}Subject: ours\n{chain}").replace('\n', " \r\n  "));
    Certificates::new(Pem::new(&saved), Pem::new(&saved), None).unwrap();

    let wrong = |authority, chain, key| with(authority, chain, key).unwrap_err().to_string();
    assert!(wrong(&chain, &chain, &other_key).contains("does not fit"));
    assert!(wrong(&chain, &key, &key).contains("no certificate"));
    assert!(wrong(&chain, &chain, &chain).contains("no private key"));
    assert!(wrong(&chain[..100], &chain, &key).contains("damaged"));
    assert!(Pem::read("/nowhere/ca.pem".as_ref()).err().unwrap().to_string().contains("/nowhere/ca.pem"));
}
