//! The page's files, built into the binary: as they are served, and as one file that needs no server.

use bytes::Bytes;

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("page/", $name)))),*] };
}

const INDEX: &str = include_str!("page/index.html");
/// All that `index.html` links to.
const FILES: &[(&str, &str)] = &files![
    "style.css",
    "dom.js",
    "api.js",
    "tables.js",
    "stream.js",
    "flame.js",
    "graph.js",
    "overview.js",
    "details.js",
    "lists.js",
    "app.js"
];

/// A report runs only what it holds, and reaches nothing.
const STANDALONE_POLICY: &str = "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; \
    script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'\">";

/// The path, media type and text of each file. The page's links carry the token, since its files need it too.
pub(super) fn served(token: &str) -> impl Iterator<Item = (&'static str, &'static str, Bytes)> + use<> {
    let link = |page: String, (name, _): &(&str, &str)| {
        page.replace(&format!("\"{name}\""), &format!("\"{name}?token={token}\""))
    };
    let index = ("", "text/html; charset=utf-8", FILES.iter().fold(INDEX.into(), link).into());
    let media_type = |name: &str| {
        if name.ends_with(".css") { "text/css; charset=utf-8" } else { "text/javascript; charset=utf-8" }
    };
    FILES
        .iter()
        .map(move |(name, text)| (*name, media_type(name), Bytes::from_static(text.as_bytes())))
        .chain([index])
}

/// The page with its styles and scripts inside, and `answers` in place of a server.
pub(crate) fn standalone(answers: &str) -> String {
    let (head, rest) = INDEX.split_once("<link rel=\"stylesheet\"").expect("the page has a style sheet");
    let (body, scripts) = rest.split_once("<script src=").expect("the page has scripts");
    let inline = |part: String| {
        FILES.iter().fold(part, |part, (name, text)| {
            part.replace(
                &format!("<link rel=\"stylesheet\" href=\"{name}\">"),
                &format!("<style>\n{text}</style>"),
            )
            .replace(&format!("<script src=\"{name}\"></script>"), &format!("<script>\n{text}</script>"))
        })
    };
    // With no "<" in it, no text of a user's can end the element.
    let answers = answers.replace('<', "\\u003c");
    format!(
        "{head}{STANDALONE_POLICY}\n{}<script type=\"application/json\" id=\"recorded\">{answers}</script>\n{}",
        inline(format!("<link rel=\"stylesheet\"{body}")),
        inline(format!("<script src={scripts}")),
    )
}
