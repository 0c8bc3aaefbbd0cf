//! The scheduler's HTTP server: a page for people and JSON for programs, behind a token.

mod guard;
mod metrics;
pub(crate) mod page;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, RawQuery, Request, State},
    http::{Method, header},
    middleware,
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use serde_json::json;
use tokio::net::TcpListener;

use crate::{
    Error,
    watch::{Params, Refusal, Watch},
};

/// A port that is bound, and not yet served.
pub(crate) struct Dashboard {
    listener: std::net::TcpListener,
    token: String,
    /// Empty, or a slash and a path.
    prefix: String,
    pub link: String,
}

impl Dashboard {
    pub(crate) async fn bind(address: &str, prefix: &str, token: String) -> Result<Self, Error> {
        let full = match address.trim_start_matches("http://").trim_end_matches('/') {
            port if !port.contains(':') => format!("127.0.0.1:{port}"),
            port if port.starts_with(':') => format!("127.0.0.1{port}"),
            full => full.into(),
        };
        let parts = prefix.trim().split('/').filter(|part| !part.is_empty());
        let plain = |part: &str| part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.~@".contains(c));
        if !parts.clone().all(|part| plain(part) && !matches!(part, "." | "..")) {
            return Err(Error::BadPrefix(prefix.into()));
        }
        let prefix: String = parts.flat_map(|part| ["/", part]).collect();
        let listener =
            TcpListener::bind(&full).await.map_err(|cause| Error::Dashboard { address: full, cause })?;
        let place = whimbrel_protocol::Address::from(listener.local_addr()?)
            .dialable()?
            .to_string()
            .replacen("tcp", "http", 1);
        Ok(Self {
            listener: listener.into_std()?,
            link: format!("{place}{prefix}/?token={token}"),
            token,
            prefix,
        })
    }

    pub(crate) async fn serve(self, watch: Arc<Watch>) -> std::io::Result<()> {
        let Self { listener, token, prefix, .. } = self;
        let mut router = Router::new()
            .route(&format!("{prefix}/metrics"), get(scrape))
            .route(&format!("{prefix}/api/v1/{{*path}}"), get(api).post(api))
            .with_state(watch);
        for (name, media_type, text) in page::served(&token) {
            let file = move || std::future::ready(([(header::CONTENT_TYPE, media_type)], text.clone()));
            router = router.route(&format!("{prefix}/{name}"), get(file));
        }
        let health = get(|| async { "ok\n" });
        router = router
            .layer(middleware::from_fn_with_state(blake3::hash(token.as_bytes()), guard::guard))
            .route("/health", health.clone());
        if let Some((_, last)) = prefix.rsplit_once('/') {
            // The page's links are relative, so its own address must end in a slash.
            let last = last.to_owned();
            let slash = move |RawQuery(query): RawQuery| {
                std::future::ready(Redirect::temporary(&format!("./{last}/?{}", query.unwrap_or_default())))
            };
            router = router.route(&format!("{prefix}/health"), health);
            router = if prefix == "/health" { router } else { router.route(&prefix, get(slash)) };
        }
        axum::serve(TcpListener::from_std(listener)?, router).await
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}

async fn api(
    State(watch): State<Arc<Watch>>,
    Path(path): Path<String>,
    request: Request,
) -> Result<Response, Refusal> {
    let params = Params::parse(request.uri().query().unwrap_or_default())?;
    let is_action = request.method() == Method::POST;
    let answer = async move {
        if is_action { watch.post(&path, &params).await } else { watch.get(&path, &params).await }
    };
    Ok(Json(to_its_end(answer).await?).into_response())
}

async fn scrape(State(watch): State<Arc<Watch>>) -> Result<Response, Refusal> {
    let text = to_its_end(async move { Ok(metrics::text(&watch.view().await?)) }).await?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}

/// A browser may hang up at any moment, and the sightings that its request has taken must not be lost.
async fn to_its_end<T: Send + 'static>(
    work: impl Future<Output = Result<T, Refusal>> + Send + 'static,
) -> Result<T, Refusal> {
    tokio::spawn(work).await.map_err(|error| Refusal::unavailable(error.to_string()))?
}
