//! Who may look, who may act, and what a browser is allowed to do with the answer.

use axum::{
    extract::{Query, Request, State},
    http::{HeaderMap, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use serde::Deserialize;

use crate::watch::Refusal;

/// The page runs only its own scripts, and loads nothing from anywhere else.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

#[derive(Deserialize)]
pub(super) struct Credentials {
    token: Option<String>,
}

pub(super) async fn guard(
    State(expected): State<blake3::Hash>,
    Query(query): Query<Credentials>,
    request: Request,
    next: Next,
) -> Response {
    let is_action = !request.method().is_safe();
    let bearer = text(request.headers(), "authorization").and_then(|value| value.split_once(' '));
    let bearer =
        bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    // A form on another site can put a token in a query, but never in a header.
    let token = bearer.or(query.token.as_deref().filter(|_| !is_action));
    // Hashes compare in constant time.
    let response = if !token.is_some_and(|token| blake3::hash(token.as_bytes()) == expected) {
        let help = match is_action {
            true => "an action needs the dashboard's token as the header \"Authorization: Bearer …\"",
            false => {
                "this needs the dashboard's token: open the link that the scheduler printed, or client.dashboard_link"
            }
        };
        ([(header::WWW_AUTHENTICATE, "Bearer")], Refusal(StatusCode::UNAUTHORIZED, help.into()))
            .into_response()
    } else if is_action && is_foreign(request.headers()) {
        let cause =
            "actions are refused from another origin; a proxy must pass on Host, or set X-Forwarded-Host";
        Refusal(StatusCode::FORBIDDEN, cause.into()).into_response()
    } else {
        next.run(request).await
    };
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        // With no-referrer, a browser would call the page's own origin "null".
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, response).into_response()
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Browsers send `Sec-Fetch-Site` only to HTTPS and to localhost. Other programs send neither header.
fn is_foreign(headers: &HeaderMap) -> bool {
    if let Some(site) = text(headers, "sec-fetch-site") {
        return !matches!(site, "same-origin" | "none");
    }
    let Some(origin) = text(headers, "origin") else { return false };
    let mut ours =
        ["host", "x-forwarded-host"].into_iter().filter_map(|name| text(headers, name)?.split(',').next());
    !origin.split_once("://").is_some_and(|(_, host)| ours.any(|ours| ours.trim().eq_ignore_ascii_case(host)))
}
