//! Where something listens.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use crate::Error;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Address {
    /// An IPv6 host has no brackets here. Port 0 takes a free port when listening.
    Tcp {
        host: String,
        port: u16,
    },
    /// A path that begins with `@` names a socket in Linux's abstract namespace.
    Unix(PathBuf),
    /// A name within this process.
    Inproc(String),
    Tls {
        host: String,
        port: u16,
    },
    /// The TCP port at which two ends meet, before UCX carries their bytes.
    Ucx {
        host: String,
        port: u16,
    },
}

impl Address {
    pub fn tcp(host: impl Into<String>, port: u16) -> Self {
        Self::Tcp { host: host.into(), port }
    }

    /// An in-process address that nothing else has.
    pub fn fresh_inproc() -> Self {
        Self::Inproc(uuid::Uuid::new_v4().simple().to_string())
    }

    /// An abstract Unix socket that nothing else has. It leaves no file behind.
    pub fn fresh_unix() -> Self {
        Self::Unix(format!("@whimbrel-{}", uuid::Uuid::new_v4().simple()).into())
    }

    /// On `tcp`, `tls` or `ucx`.
    pub fn with_port(scheme: &str, host: impl Into<String>, port: u16) -> Result<Self, Error> {
        let host = host.into();
        match scheme {
            "tcp" => Ok(Self::Tcp { host, port }),
            "tls" => Ok(Self::Tls { host, port }),
            "ucx" => Ok(Self::Ucx { host, port }),
            _ => Err(unknown_scheme(&format!("{scheme}://{host}:{port}"), scheme)),
        }
    }

    pub fn scheme(&self) -> &'static str {
        match self {
            Self::Tcp { .. } => "tcp",
            Self::Tls { .. } => "tls",
            Self::Ucx { .. } => "ucx",
            Self::Unix(_) => "unix",
            Self::Inproc(_) => "inproc",
        }
    }

    fn place(&self) -> Option<(&str, u16)> {
        match self {
            Self::Tcp { host, port } | Self::Tls { host, port } | Self::Ucx { host, port } => {
                Some((host, *port))
            }
            Self::Unix(_) | Self::Inproc(_) => None,
        }
    }

    pub fn host(&self) -> Option<&str> {
        self.place().map(|(host, _)| host)
    }

    pub fn port(&self) -> Option<u16> {
        self.place().map(|(_, port)| port)
    }

    /// Whether it is on `tls://` or `ucx://`. A cluster there takes no short cut on one host.
    #[doc(hidden)]
    pub fn excludes_short_cuts(&self) -> bool {
        matches!(self, Self::Tls { .. } | Self::Ucx { .. })
    }

    /// Another place on the same transport, or on TCP if that has no ports.
    #[doc(hidden)]
    pub fn at(&self, host: impl Into<String>, port: u16) -> Self {
        let host = host.into();
        match self {
            Self::Tls { .. } => Self::Tls { host, port },
            Self::Ucx { .. } => Self::Ucx { host, port },
            _ => Self::Tcp { host, port },
        }
    }

    pub(crate) fn at_socket(&self, socket: SocketAddr) -> Self {
        self.at(socket.ip().to_canonical().to_string(), socket.port())
    }

    /// Somewhere free to listen, which can be reached from wherever this address can.
    #[doc(hidden)]
    pub fn sibling(&self) -> Self {
        match (self, self.host()) {
            (_, Some(host)) => self.at(host, 0),
            (Self::Unix(_), _) => Self::fresh_unix(),
            _ => Self::fresh_inproc(),
        }
    }

    /// The address to give others for a listener, which may be on every interface.
    #[doc(hidden)]
    pub fn dialable(&self) -> Result<Self, Error> {
        let Some((host, port)) = self.place() else { return Ok(self.clone()) };
        let Some(any) = host.parse::<IpAddr>().ok().filter(IpAddr::is_unspecified) else {
            return Ok(self.clone());
        };
        let interfaces = if_addrs::get_if_addrs()?;
        let usable = interfaces
            .iter()
            .filter(|interface| interface.ip().is_ipv4() == any.is_ipv4() && !interface.is_link_local());
        let best = usable.min_by_key(|interface| interface.is_loopback());
        Ok(best.map_or(self.clone(), |interface| self.at(interface.ip().to_string(), port)))
    }
}

pub(crate) fn unknown_scheme(text: &str, scheme: &str) -> Error {
    let reason = format!("{scheme}:// is not supported; tcp://, tls://, ucx://, unix:// and inproc:// are");
    Error::BadAddress { text: text.into(), reason }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        Self::tcp(socket.ip().to_canonical().to_string(), socket.port())
    }
}

impl FromStr for Address {
    type Err = Error;

    /// With no scheme, the address is taken as TCP.
    fn from_str(text: &str) -> Result<Self, Error> {
        let bad = |reason: &str| Error::BadAddress { text: text.into(), reason: reason.into() };
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("tcp", text.trim()));
        match scheme.to_ascii_lowercase().as_str() {
            scheme @ ("tcp" | "tls" | "ucx") => {
                let (host, port) =
                    rest.trim_end_matches('/').rsplit_once(':').ok_or(bad("it has no port"))?;
                let port = port.parse().map_err(|_| bad("its port is not a number from 0 to 65535"))?;
                let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
                    Some(host) => host,
                    None if host.contains(':') => return Err(bad("an IPv6 host needs brackets")),
                    None => host,
                };
                Self::with_port(scheme, if host.is_empty() { "0.0.0.0" } else { host }, port)
            }
            "unix" | "inproc" if rest.is_empty() => Err(bad("nothing follows its scheme")),
            "unix" => Ok(Self::Unix(rest.into())),
            "inproc" => Ok(Self::Inproc(rest.into())),
            _ => Err(unknown_scheme(text, scheme)),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://", self.scheme())?;
        match self {
            Self::Tcp { host, port } | Self::Tls { host, port } | Self::Ucx { host, port } => {
                if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
            }
            Self::Unix(path) => write!(f, "{}", path.display()),
            Self::Inproc(name) => f.write_str(name),
        }
    }
}
