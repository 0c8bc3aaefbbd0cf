//! Fetches an archive, or every object under a prefix, from S3.

use std::{
    fs::{self, File},
    io::{self, Seek, Write},
    path::Path,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use object_store::{
    ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Setting},
    path::Path as Key,
};

use super::{archive, check_size, inside};

pub(super) const HINT: &str =
    "check the URL, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL";

const PARALLEL_REQUESTS: usize = 16;

/// `location` is `bucket/key`.
pub(super) async fn fetch(location: &str, folder: &Path) -> io::Result<()> {
    let (bucket, key) = location.split_once('/').unwrap_or((location, ""));
    let key = Key::parse(key).map_err(io::Error::other)?;
    // It fails only if one is installed already.
    #[allow(deprecated, reason = "the other provider needs a C build of its own")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let store = configure(AmazonS3Builder::from_env()).with_bucket_name(bucket).build()?;

    if archive::is_archive(location) {
        let mut file = tempfile::tempfile()?;
        download(&store, &key, &mut file).await?;
        file.rewind()?;
        return archive::extract(file, folder);
    }
    let (mut listing, mut keys, mut total_bytes) = (store.list(Some(&key)), Vec::new(), 0);
    while let Some(object) = listing.try_next().await? {
        total_bytes += object.size + archive::HEADER_BYTES;
        check_size(total_bytes)?;
        keys.push((object.location, object.size));
    }
    let mut files = Vec::new();
    for (object, size) in &keys {
        let name = object.as_ref().strip_prefix(key.as_ref()).unwrap_or_default().trim_start_matches('/');
        // Consoles mark a folder with an empty object.
        let is_parent = |(other, _): &(Key, u64)| other != object && other.prefix_matches(object);
        if !name.is_empty() && (*size > 0 || !keys.iter().any(is_parent)) {
            files.push((object, *size, folder.join(inside(Path::new(name))?)));
        }
    }
    if files.is_empty() {
        return Err(io::Error::other("it names no archive, and no objects are under it"));
    }
    let store = &store;
    let downloads = stream::iter(files).map(|(object, size, path)| async move {
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        let mut file = File::create(path)?;
        if size == 0 { Ok(()) } else { download(store, object, &mut file).await }
    });
    downloads.buffer_unordered(PARALLEL_REQUESTS).try_collect().await
}

fn configure(builder: AmazonS3Builder) -> AmazonS3Builder {
    let has = |setting| builder.get_config_value(&setting).is_some();
    // With none of these the library would ask a cloud's metadata address, which is not ours to try.
    let signed = has(Setting::AccessKeyId)
        || has(Setting::SecretAccessKey)
        || has(Setting::WebIdentityTokenFile) && has(Setting::RoleArn)
        || has(Setting::ContainerCredentialsRelativeUri)
        || has(Setting::ContainerCredentialsFullUri) && has(Setting::ContainerAuthorizationTokenFile)
        || has(Setting::MetadataEndpoint);
    // An endpoint is plain HTTP only if the user wrote it so.
    let builder = builder.with_allow_http(true).with_retry(RetryConfig {
        max_retries: 4,
        retry_timeout: Duration::from_secs(30),
        ..RetryConfig::default()
    });
    if signed { builder } else { builder.with_skip_signature(true) }
}

async fn download(store: &AmazonS3, key: &Key, file: &mut File) -> io::Result<()> {
    let object = store.get(key).await?;
    check_size(object.meta.size)?;
    let mut chunks = object.into_stream();
    while let Some(chunk) = chunks.try_next().await? {
        file.write_all(&chunk)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_are_unsigned_unless_a_source_of_credentials_is_named() {
        let unsigned =
            |builder| configure(builder).get_config_value(&Setting::SkipSignature).unwrap() == "true";
        assert!(unsigned(AmazonS3Builder::new()));
        assert!(unsigned(AmazonS3Builder::new().with_config(Setting::RoleArn, "role")));
        assert!(!unsigned(AmazonS3Builder::new().with_access_key_id("id").with_secret_access_key("key")));
    }
}
