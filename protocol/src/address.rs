//! Where something listens.

use std::{fmt, net::SocketAddr, path::PathBuf, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::Error;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Address {
    /// An IPv6 host has no brackets here. Port 0 takes a free port when listening.
    Tcp { host: String, port: u16 },
    /// A path that begins with `@` names a socket in Linux's abstract namespace.
    Unix(PathBuf),
    /// A name within this process.
    Inproc(String),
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

    pub fn host(&self) -> Option<&str> {
        match self {
            Self::Tcp { host, .. } => Some(host),
            Self::Unix(_) | Self::Inproc(_) => None,
        }
    }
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
            "tcp" => {
                let (host, port) =
                    rest.trim_end_matches('/').rsplit_once(':').ok_or(bad("it has no port"))?;
                let port = port.parse().map_err(|_| bad("its port is not a number from 0 to 65535"))?;
                let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
                    Some(host) => host,
                    None if host.contains(':') => return Err(bad("an IPv6 host needs brackets")),
                    None => host,
                };
                Ok(Self::tcp(if host.is_empty() { "0.0.0.0" } else { host }, port))
            }
            "unix" | "inproc" if rest.is_empty() => Err(bad("nothing follows its scheme")),
            "unix" => Ok(Self::Unix(rest.into())),
            "inproc" => Ok(Self::Inproc(rest.into())),
            _ => Err(bad(&format!("{scheme}:// is not supported; tcp://, unix:// and inproc:// are"))),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "tcp://[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "tcp://{host}:{port}"),
            Self::Unix(path) => write!(f, "unix://{}", path.display()),
            Self::Inproc(name) => write!(f, "inproc://{name}"),
        }
    }
}
