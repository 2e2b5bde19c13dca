//! Which key a request gets.

use std::net::IpAddr;
use std::sync::Arc;

use axum::http::{HeaderName, Request, request};
use tidegate::http::{ClientAddress, Limit, ProxyHeader, RateLimitLayer};
use tidegate::{AddressKey, Keyed, Quotas, Rate, TokenBucket};

use crate::{client_request, collect_statuses, create_hourly, request_from, send_request};

const PROXY: &str = "10.0.0.1";

async fn is_keyed_as(header: ProxyHeader, request: request::Builder, expected: &str) -> bool {
    let table = Arc::new(create_hourly(1));
    let layer =
        RateLimitLayer::new(table.clone()).trust_proxies(header, ["10.0.0.0/8".parse().unwrap()]);
    assert_eq!(send_request(&layer, request).await.status(), 200);
    table.available(&expected.parse::<IpAddr>().unwrap()) == 0
}

fn create_str_keyed(per_hour: u64) -> Arc<Keyed<String>> {
    Arc::new(Keyed::new(TokenBucket::new(Rate::per_hour(per_hour)), 100).unwrap())
}

/// The client of a request whose only header is `name`.
fn find_client(clients: &ClientAddress, peer: Option<&str>, name: &str, lines: &[&str]) -> String {
    let peer = peer.map(|peer| peer.parse().unwrap());
    let client = clients.find(peer, |requested| if requested == name { lines } else { &[] });
    client.map_or("nobody".into(), |client| client.to_string())
}

fn request_with_lines(peer: &str, name: &str, lines: &[&str]) -> request::Builder {
    lines.iter().fold(request_from(peer), |request, line| request.header(name, *line))
}

#[tokio::test]
async fn x_forwarded_for_is_read_from_the_right() {
    let huge = format!("{}203.0.113.7", "1.1.1.1, ".repeat(100_000));
    let cut_short = format!("1{}1.2.3.4", " ".repeat(100_000));
    let cut_to_nothing = format!("2.2.2.2{}", ",".repeat(100_000));
    let endless_proxies = format!("1.1.1.1{}", ", 10.0.0.2".repeat(100));
    let cases: [(&[&str], &str); 20] = [
        (&["1.1.1.1, 203.0.113.7"], "203.0.113.7"),
        (&["\"unclosed, 203.0.113.7"], "203.0.113.7"),
        (&["1.1.1.1", "203.0.113.7"], "203.0.113.7"),
        (&["203.0.113.7", "10.0.0.9"], "203.0.113.7"),
        (&["1.1.1.1,203.0.113.7:8080"], "203.0.113.7"),
        (&["1.1.1.1, 203.0.113.7 ,\t10.9.9.9"], "203.0.113.7"),
        (&["::ffff:102:304"], "1.2.3.4"),
        (&["[2001:db8::7]:443"], "2001:db8::"),
        (&["1.1.1.1, unknown"], PROXY),
        (&["1.1.1.1, nonsense, 10.0.0.2"], "10.0.0.2"),
        (&["1.1.1.1, 203.0.113.7,"], "203.0.113.7"),
        (&["203.0.113.7, , 10.0.0.2", ""], "203.0.113.7"),
        (&["1.1.1.1, fe80::1%eth0"], "fe80::"),
        (&["1.1.1.1, [fe80::1%25eth0]:443"], "fe80::"),
        (&["1.1.1.1, 2.2.2.2%eth0"], PROXY),
        (&[], PROXY),
        (&[&huge], "203.0.113.7"),
        (&[&cut_short], PROXY),
        (&["1.1.1.1", &cut_to_nothing], PROXY),
        (&[&endless_proxies], "10.0.0.2"),
    ];
    for (lines, expected) in cases {
        let request =
            request_with_lines(PROXY, "x-forwarded-for", lines).header("forwarded", "for=9.9.9.9");
        assert!(
            is_keyed_as(ProxyHeader::XForwardedFor, request, expected).await,
            "{:.60}",
            lines.concat()
        );
    }
}

#[tokio::test]
async fn forwarded_is_read_from_the_right() {
    let cases = [
        ("for=1.1.1.1, For=203.0.113.7;proto=https", "203.0.113.7"),
        ("by=10.0.0.1; for=\"[2001:db8::17]:4711\"", "2001:db8::"),
        ("for=\"203.0.113.7:_port\", for=10.0.0.2", "203.0.113.7"),
        ("for=\"1.1.1.1, for=203.0.113.7", "203.0.113.7"),
        ("for=203.0.113.7;host=\"a,for=1.1.1.1;b=\"", "203.0.113.7"),
        ("for=203.0.113.7;host=\"a\\\",for=1.1.1.1;b=\\\"\"", PROXY),
        ("for=1.1.1.1, for=_hidden", PROXY),
        ("for=1.1.1.1, proto=https", PROXY),
        ("for=1.1.1.1;for=2.2.2.2", PROXY),
    ];
    for (line, expected) in cases {
        let request =
            request_with_lines(PROXY, "forwarded", &[line]).header("x-forwarded-for", "9.9.9.9");
        assert!(is_keyed_as(ProxyHeader::Forwarded, request, expected).await, "{line}");
    }
}

#[tokio::test]
async fn nothing_a_client_sends_changes_what_the_proxy_added() {
    const PIECES: [&[u8]; 13] = [
        b"for=",
        b"1.1.1.1",
        b"10.0.0.3",
        b",",
        b";",
        b"\"",
        b"\\",
        b" ",
        b"[",
        b"]",
        b":",
        b"::1",
        b"\xff",
    ];
    let mut rng = fastrand::Rng::with_seed(3);
    let headers = [
        (ProxyHeader::XForwardedFor, "x-forwarded-for", ", 203.0.113.7"),
        (ProxyHeader::Forwarded, "forwarded", ", for=\"203.0.113.7:80\";proto=http"),
    ];
    for (header, name, added) in headers.into_iter().cycle().take(4_000) {
        let forged: Vec<u8> =
            (0..rng.usize(..12)).flat_map(|_| rng.choice(PIECES).unwrap()).copied().collect();
        let request = request_from(PROXY).header(name, [&forged, added.as_bytes()].concat());
        assert!(is_keyed_as(header, request, "203.0.113.7").await, "{}", forged.escape_ascii());
        // On its own it may be anything, but is always read without a panic.
        is_keyed_as(header, request_from(PROXY).header(name, forged), PROXY).await;
    }
}

#[tokio::test]
async fn header_is_read_only_from_trusted_peer() {
    let forged = |peer, claim| request_with_lines(peer, "x-forwarded-for", &[claim]);
    assert!(
        is_keyed_as(ProxyHeader::XForwardedFor, forged("192.0.2.1", "203.0.113.7"), "192.0.2.1")
            .await
    );
    assert!(
        is_keyed_as(
            ProxyHeader::XForwardedFor,
            forged("::ffff:10.0.0.1", "203.0.113.7"),
            "203.0.113.7"
        )
        .await
    );
    let by_default = RateLimitLayer::new(create_hourly(1));
    assert_eq!(
        collect_statuses(
            &by_default,
            [forged("127.0.0.1", "1.1.1.1"), forged("127.0.0.1", "2.2.2.2")]
        )
        .await,
        [200, 429]
    );
}

#[tokio::test]
async fn addresses_are_folded_and_grouped() {
    let peers = || {
        ["1.2.3.4", "::ffff:102:304", "2001:db8::1", "2001:db8::ffff:2", "2001:db8:0:1::1"]
            .map(request_from)
    };
    let with_prefix = |bits| RateLimitLayer::new(create_hourly(1)).ipv6_prefix(bits).unwrap();
    assert_eq!(
        collect_statuses(&RateLimitLayer::new(create_hourly(1)), peers()).await,
        [200, 429, 200, 429, 200]
    );
    assert_eq!(collect_statuses(&with_prefix(128), peers()).await, [200, 429, 200, 200, 200]);
    assert_eq!(collect_statuses(&with_prefix(48), peers()).await, [200, 429, 200, 429, 429]);
    assert_eq!(collect_statuses(&with_prefix(0), peers()).await, [200, 429, 200, 429, 429]);
}

#[tokio::test]
async fn a_request_without_its_key_is_limited_by_address() {
    let keys = create_str_keyed(1);
    let layer =
        RateLimitLayer::new(Limit::from(keys.clone()).key_header("x-api-key".parse().unwrap()));
    let with_key = |key: &[u8]| client_request().header("x-api-key", key);
    let requests = [
        with_key(b"a"),
        with_key(b" a "),
        with_key(b"b"),
        client_request(),
        with_key(b""),
        with_key(b"\xff"),
    ];
    assert_eq!(collect_statuses(&layer, requests).await, [200, 429, 200, 200, 429, 429]);
    keys.reset("a");
    assert_eq!(
        collect_statuses(&layer, [with_key(b"a"), with_key(b"192.0.2.1")]).await,
        [200, 200]
    );
}

#[tokio::test]
async fn invented_keys_do_not_escape_an_address_limit() {
    let by_key = || Limit::from(create_str_keyed(1)).key_header("x-api-key".parse().unwrap());
    for limit in [Limit::from(create_hourly(2)).and(by_key()), by_key().and(create_hourly(2))] {
        let layer = RateLimitLayer::new(limit.unwrap());
        let requests = ["a", "a", "b", "c"].map(|key| client_request().header("x-api-key", key));
        assert_eq!(collect_statuses(&layer, requests).await, [200, 429, 200, 429]);
    }
}

#[tokio::test]
async fn a_handler_can_reset_the_client_that_the_layer_limited() {
    for peer in ["1.2.3.4", "::ffff:1.2.3.4", "2001:db8::7"] {
        let table = Arc::new(create_hourly(1));
        let layer = RateLimitLayer::new(table.clone());
        assert_eq!(
            collect_statuses(&layer, [request_from(peer), request_from(peer)]).await,
            [200, 429]
        );
        let (head, ()) = request_from(peer).body(()).unwrap().into_parts();
        table.reset(&layer.client_address(&head).unwrap());
        assert_eq!(collect_statuses(&layer, [request_from(peer)]).await, [200]);
    }
}

#[tokio::test]
async fn missing_connection_info_error_names_the_fix() {
    let response = send_request(&RateLimitLayer::new(create_hourly(1)), Request::builder()).await;
    assert_eq!(response.status(), 500);
    let problem: serde_json::Value = serde_json::from_str(response.body()).unwrap();
    assert!(problem["detail"].as_str().unwrap().contains("into_make_service_with_connect_info"));
}

#[test]
fn an_address_that_embeds_ipv4_is_that_client() {
    let cases = [
        ("64:ff9b::203.0.113.1", "203.0.113.1"),
        ("64:ff9b::198.51.100.2", "198.51.100.2"),
        ("64:ff9b:1:fffe::203.0.113.1", "203.0.113.1"),
        // 192.0.2.33 under a /64, laid out as in section 2.4 of RFC 6052.
        ("64:ff9b:1:344:c0:2:2100:0", "64:ff9b:1:344:c0:2:2100:0"),
        ("::ffff:203.0.113.1", "203.0.113.1"),
        ("::ffff:0:203.0.113.1", "203.0.113.1"),
        ("::203.0.113.1", "203.0.113.1"),
        ("2002:cb00:7101:abcd::1", "203.0.113.1"),
        ("2001:0:4136:e378:8000:63bf:3fff:fdd2", "192.0.2.45"),
        ("2001:db8::5efe:203.0.113.1", "2001:db8::"),
        ("::1", "::"),
    ];
    for (peer, expected) in cases {
        assert_eq!(find_client(&ClientAddress::new(), Some(peer), "", &[]), expected, "{peer}");
    }
}

#[test]
fn a_range_may_be_written_mapped_and_a_tunnel_is_never_a_proxy() {
    let range = "::ffff:10.0.0.0/104".parse().unwrap();
    let clients = ClientAddress::new().trust_proxies(ProxyHeader::XForwardedFor, [range]);
    let cases = [
        ("10.1.2.3", "203.0.113.7"),
        ("::ffff:10.1.2.3", "203.0.113.7"),
        ("11.0.0.1", "11.0.0.1"),
        ("2002:a00:1::", "10.0.0.1"),
        ("64:ff9b::10.0.0.1", "10.0.0.1"),
    ];
    for (peer, expected) in cases {
        assert_eq!(
            find_client(&clients, Some(peer), "x-forwarded-for", &["203.0.113.7"]),
            expected
        );
    }
}

#[test]
fn a_header_of_one_address_is_read_from_trusted_peers() {
    static OTHER: HeaderName = HeaderName::from_static("true-client-ip");
    let headers = [
        (ProxyHeader::XRealIp, "x-real-ip"),
        (ProxyHeader::CfConnectingIp, "cf-connecting-ip"),
        (ProxyHeader::FlyClientIp, "fly-client-ip"),
        (ProxyHeader::Other(&OTHER), "true-client-ip"),
    ];
    for (header, name) in headers {
        let clients = ClientAddress::new().trust_proxies(header, ["10.0.0.0/8".parse().unwrap()]);
        assert_eq!(find_client(&clients, Some(PROXY), name, &["203.0.113.7"]), "203.0.113.7");
        assert_eq!(find_client(&clients, Some("192.0.2.1"), name, &["203.0.113.7"]), "192.0.2.1");
        assert_eq!(find_client(&clients, Some(PROXY), "x-forwarded-for", &["203.0.113.7"]), PROXY);
        // Only the last value can be the proxy's, even if that is a trusted address.
        assert_eq!(find_client(&clients, Some(PROXY), name, &["1.1.1.1", "10.0.0.2"]), "10.0.0.2");
        let two_hops = ClientAddress::new().trust_hops(header, 2);
        assert_eq!(find_client(&two_hops, None, name, &["1.1.1.1, 203.0.113.7"]), "203.0.113.7");
    }
}

#[test]
fn a_hop_count_picks_from_the_right() {
    let cases: [(usize, Option<&str>, &[&str], &str); 9] = [
        (1, Some(PROXY), &["198.51.100.1, 203.0.113.7"], "203.0.113.7"),
        (1, None, &["198.51.100.1, 203.0.113.7"], "203.0.113.7"),
        (2, Some(PROXY), &["1.1.1.1, 198.51.100.1", "203.0.113.7"], "198.51.100.1"),
        (2, None, &["198.51.100.1, unix:"], "198.51.100.1"),
        (0, Some(PROXY), &["203.0.113.7"], PROXY),
        (2, Some(PROXY), &["203.0.113.7"], PROXY),
        (usize::MAX, Some(PROXY), &["203.0.113.7"], PROXY),
        (1, Some(PROXY), &["198.51.100.1, unknown"], PROXY),
        (1, None, &[], "nobody"),
    ];
    for (hops, peer, lines, expected) in cases {
        let clients = ClientAddress::new().trust_hops(ProxyHeader::XForwardedFor, hops);
        assert_eq!(
            find_client(&clients, peer, "x-forwarded-for", lines),
            expected,
            "{hops} {lines:?}"
        );
    }
}

#[tokio::test]
async fn an_unknown_peer_is_not_a_trusted_one() {
    let layer = RateLimitLayer::new(create_hourly(1))
        .trust_proxies(ProxyHeader::XForwardedFor, ["0.0.0.0/0".parse().unwrap()]);
    let request = Request::builder().header("x-forwarded-for", "203.0.113.7");
    assert_eq!(collect_statuses(&layer, [request]).await, [500]);
}

#[tokio::test]
async fn a_handlers_key_is_the_layers_key() {
    let numbers = Arc::new(Keyed::<u64>::new(TokenBucket::new(Rate::per_hour(1)), 100).unwrap());
    let by_user = Limit::from(numbers.clone()).key(|request| {
        Some(request.headers.get("x-user")?.to_str().ok()?.parse::<u64>().ok()?.into())
    });
    numbers.charge(&7, 1);
    let requests = ["7", "8"].map(|user| client_request().header("x-user", user));
    assert_eq!(collect_statuses(&RateLimitLayer::new(by_user), requests).await, [429, 200]);

    let texts = create_str_keyed(1);
    texts.charge("192.0.2.1", 1);
    let requests = [client_request(), request_from("192.0.2.2")];
    assert_eq!(collect_statuses(&RateLimitLayer::new(texts.clone()), requests).await, [429, 200]);

    texts.charge("clé-秘密", 1);
    let by_header = Limit::from(texts).key_header("x-api-key".parse().unwrap());
    let requests =
        ["clé-秘密", "clé"].map(|key| client_request().header("x-api-key", key.as_bytes()));
    assert_eq!(collect_statuses(&RateLimitLayer::new(by_header), requests).await, [429, 200]);
}

#[test]
fn cloudfront_viewer_address_is_parsed_without_its_port() {
    static NAME: HeaderName = HeaderName::from_static("cloudfront-viewer-address");
    let cases = [
        ("2001:db8:0:0:0:0:0:7:46532", "2001:db8::"),
        // Read as a ninth group, this port would shift the 1 into the /64.
        ("2001:db8::1:2:3:4:443", "2001:db8::"),
        ("2001:db8::7:46532", "2001:db8::"),
        ("203.0.113.7:46532", "203.0.113.7"),
        ("nonsense", PROXY),
    ];
    for header in [ProxyHeader::CloudFrontViewerAddress, ProxyHeader::Other(&NAME)] {
        let clients = ClientAddress::new().trust_hops(header, 1);
        for (line, expected) in cases {
            assert_eq!(
                find_client(&clients, Some(PROXY), NAME.as_str(), &[line]),
                expected,
                "{line}"
            );
        }
    }
    // A proxy may copy the value into another header.
    let clients = ClientAddress::new().trust_hops(ProxyHeader::XRealIp, 1);
    assert_eq!(find_client(&clients, Some(PROXY), "x-real-ip", &[cases[0].0]), "2001:db8::");
}

#[tokio::test]
async fn address_key_equals_the_layers_key() {
    for peer in ["192.0.2.1", "::ffff:192.0.2.1", "2001:db8:1:2::7", "2002:cb00:7101::1"] {
        let address: IpAddr = peer.parse().unwrap();
        for (bits, key) in [
            (64, AddressKey::from(address)),
            (128, AddressKey::with_ipv6_prefix(address, 128).unwrap()),
        ] {
            let (addresses, texts) = (Arc::new(create_hourly(1)), create_str_keyed(1));
            let quotas = Quotas::in_memory("1/hour".parse().unwrap(), 10).unwrap();
            let limit =
                Limit::from(addresses.clone()).and(texts.clone()).unwrap().and(quotas.clone());
            let layer = RateLimitLayer::new(limit.unwrap()).ipv6_prefix(bits).unwrap();
            assert_eq!(collect_statuses(&layer, [request_from(peer)]).await, [200]);
            assert_eq!(
                (addresses.available(&key.address()), texts.available(key.as_str())),
                (0, 0)
            );
            assert!(quotas.peek(key, 1).await.is_err(), "{peer}");
        }
    }
}
