//! What a `whimbrel.Security` comes to for one role.

use std::{path::Path, sync::Arc};

use pyo3::{exceptions::PyValueError, prelude::*};
use whimbrel_protocol::{Certificates, Error, Pem, Secret};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Credentials>()?;
    module.add_function(wrap_pyfunction!(generate_certificate, module)?)
}

#[pyclass(frozen, module = "whimbrel._core")]
#[derive(Clone, Default)]
pub(crate) struct Credentials {
    certificates: Option<Arc<Certificates>>,
    #[pyo3(get)]
    require_encryption: bool,
}

impl Credentials {
    pub(crate) fn add_to(&self, mut secret: Secret) -> Secret {
        if let Some(certificates) = &self.certificates {
            secret = secret.with_certificates(certificates.clone());
        }
        if self.require_encryption { secret.requiring_encryption() } else { secret }
    }

    pub(crate) fn load_secret(&self) -> Result<Secret, Error> {
        Secret::load().map(|secret| self.add_to(secret))
    }
}

#[pymethods]
impl Credentials {
    /// `files` are the authority, the certificate and its key. As in Dask, each is a path unless it has
    /// a line break.
    #[new]
    fn new(files: Option<(String, String, Option<String>)>, require_encryption: bool) -> PyResult<Self> {
        let pem = |text: String| {
            if text.contains('\n') { Ok(Pem::new(&text)) } else { Pem::read(Path::new(&text)) }
        };
        let load = |(authorities, chain, key): (_, _, Option<_>)| {
            Certificates::new(pem(authorities)?, pem(chain)?, key.map(pem).transpose()?).map(Arc::new)
        };
        Ok(Self { certificates: files.map(load).transpose().map_err(refuse)?, require_encryption })
    }

    fn requiring_encryption(&self) -> Self {
        Self { require_encryption: true, ..self.clone() }
    }
}

/// A certificate that signs itself, and its key.
#[pyfunction]
fn generate_certificate() -> PyResult<(String, String)> {
    Certificates::generate().map_err(refuse)
}

/// The cause, then the hint if there is one.
pub(crate) fn explain(error: &Error) -> String {
    error.hint().map_or_else(|| error.to_string(), |hint| format!("{error}\nhint: {hint}"))
}

pub(crate) fn refuse(error: Error) -> PyErr {
    PyValueError::new_err(explain(&error))
}
