//! Links to the named services of workers.

use whimbrel_protocol::{Error, Link, message::Contact};

use super::Core;

impl Core {
    /// A link that the caller has to itself. Poll it on a tokio runtime.
    pub async fn open_service(&self, worker: &Contact, name: &str) -> Result<Link, Error> {
        self.shared().dialer.dial(worker).await?.into_service(name).await
    }

    /// Ends when the client does, and does not keep it open.
    pub fn until_ended(&self) -> impl Future<Output = ()> + Send + use<> {
        self.shared().ended.clone().cancelled_owned()
    }
}
