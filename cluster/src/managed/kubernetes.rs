//! Sizing a Kubernetes Deployment of workers to the backlog, from a pod in the same namespace.

use std::{
    collections::HashSet,
    convert::Infallible,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use reqwest::{Certificate, Method, header::CONTENT_TYPE};
use serde_json::{Value, json};
use whimbrel_client::raw::Core;
use whimbrel_protocol::{
    Address,
    message::{Demand, WorkerInfo},
};

use super::{Group, Planner, Sizing, survey};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A Deployment whose pods each run one worker that has the pod's name.
pub struct Deployment {
    name: String,
    server: String,
    namespace: String,
    /// It is read for each request, since Kubernetes replaces it.
    token: PathBuf,
    http: reqwest::Client,
    /// Pods that are being deleted, whose workers the scheduler still lists.
    dismissed: HashSet<String>,
}

fn read(path: &Path) -> Result<String, String> {
    let text =
        std::fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(text.trim().into())
}

/// An error with its causes, without which a failed request says only that it failed.
fn explain(error: reqwest::Error) -> String {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

impl Deployment {
    /// Finds the API server as any pod does. `account` is the folder of the pod's service account.
    pub fn new(name: String, account: &Path) -> Result<Self, String> {
        let variable =
            |name| std::env::var(name).map_err(|_| format!("{name} is not set, so this is no pod"));
        let host = variable("KUBERNETES_SERVICE_HOST")?;
        let port =
            variable("KUBERNETES_SERVICE_PORT")?.parse().map_err(|_| "the API server's port is no number")?;
        let authority =
            Certificate::from_pem_bundle(read(&account.join("ca.crt"))?.as_bytes()).map_err(explain)?;
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        Ok(Self {
            name,
            server: Address::tcp(host, port).to_string().replacen("tcp", "https", 1),
            namespace: read(&account.join("namespace"))?,
            token: account.join("token"),
            http: reqwest::Client::builder()
                .tls_certs_only(authority)
                .no_proxy()
                .timeout(TIMEOUT)
                .build()
                .map_err(explain)?,
            dismissed: HashSet::new(),
        })
    }

    /// Reads an object, or merges `patch` into it.
    async fn request(&self, api: &str, object: &str, patch: Option<Value>) -> Result<Value, String> {
        let url = format!("{}/{api}/namespaces/{}/{object}", self.server, self.namespace);
        let request = match patch {
            None => self.http.request(Method::GET, url),
            Some(patch) => self
                .http
                .patch(url)
                .header(CONTENT_TYPE, "application/merge-patch+json")
                .body(patch.to_string()),
        };
        let response = request.bearer_auth(read(&self.token)?).send().await.map_err(explain)?;
        let status = response.status();
        let answer: Value =
            serde_json::from_slice(&response.bytes().await.map_err(explain)?).unwrap_or_default();
        match status.is_success() {
            true => Ok(answer),
            false => Err(format!("Kubernetes answered {status} for {object}: {}", answer["message"])),
        }
    }

    async fn scale(&self, replicas: Option<usize>) -> Result<usize, String> {
        let patch = replicas.map(|replicas| json!({"spec": {"replicas": replicas}}));
        let scale = self.request("apis/apps/v1", &format!("deployments/{}/scale", self.name), patch).await?;
        // Kubernetes leaves out a zero.
        Ok(scale["spec"]["replicas"].as_u64().unwrap_or(0) as usize)
    }

    /// Keeps the size within `sizing` until the scheduler is gone. The first request must work, and
    /// later failures are logged and tried again.
    pub async fn adapt(mut self, scheduler: &Core, sizing: &Sizing) -> Result<Infallible, String> {
        self.scale(None).await?;
        let mut planner = Planner::default();
        loop {
            let (workers, demand) = survey(scheduler).await.map_err(|error| error.to_string())?;
            if let Err(error) = self.adjust(&mut planner, sizing, &workers, &demand).await {
                tracing::warn!("{error}");
            }
            tokio::time::sleep(sizing.interval).await;
        }
    }

    async fn adjust(
        &mut self,
        planner: &mut Planner,
        sizing: &Sizing,
        workers: &[WorkerInfo],
        demand: &Demand,
    ) -> Result<(), String> {
        self.dismissed.retain(|pod| workers.iter().any(|worker| worker.spec.name == *pod));
        let replicas = self.scale(None).await?;
        let own = Group::named(&self.name, workers).workers.into_iter();
        let joined = own.filter(|worker| !self.dismissed.contains(&worker.spec.name));
        let mut groups: Vec<_> =
            joined.map(|worker| Group { name: worker.spec.name.clone(), workers: vec![worker] }).collect();
        groups.extend((groups.len()..replicas).map(|n| Group { name: n.to_string(), workers: Vec::new() }));

        let plan = planner.plan(Instant::now(), sizing, demand, &groups);
        // Kubernetes deletes pods that are not ready first, then the cheapest. SIGTERM makes them hand over.
        let cheap =
            json!({"metadata": {"annotations": {"controller.kubernetes.io/pod-deletion-cost": "-1000"}}});
        for group in plan.stop.iter().filter(|group| !group.workers.is_empty()) {
            self.request("api/v1", &format!("pods/{}", group.name), Some(cheap.clone())).await?;
        }
        if plan.start > 0 || !plan.stop.is_empty() {
            let wanted = self.scale(Some(groups.len() + plan.start - plan.stop.len())).await?;
            tracing::info!("scaled {} from {replicas} to {wanted} workers", self.name);
            self.dismissed.extend(plan.stop.iter().map(|group| group.name.clone()));
        }
        Ok(())
    }
}
