#include "base/http.h"

#include <httplib.h>

#include <algorithm>
#include <thread>

#include "base/text.h"

namespace lockstep::http {
namespace {

constexpr time_t kClientSeconds = 2;
constexpr std::size_t kMaxBodyBytes = 1024;
constexpr std::size_t kMaxThreads = 32;
constexpr std::size_t kMaxWaiting = 64;
constexpr std::string_view kBearer = "Bearer ";

std::optional<Response> ask(const std::string& address, const Request& request, Seconds timeout) {
  const std::size_t colon = address.rfind(':');
  httplib::ClientImpl client(address.substr(0, colon),
                             parse_number<int>(address.substr(colon + 1)).value_or(0));
  const auto limit = std::chrono::duration_cast<std::chrono::milliseconds>(timeout);
  client.set_connection_timeout(limit);
  client.set_read_timeout(limit);
  client.set_max_timeout(limit);
  client.set_bearer_token_auth(request.token);
  const std::string path =
      httplib::append_query_params(request.path, {request.query.begin(), request.query.end()});
  httplib::Result result = request.method == "POST" ? client.Post(path) : client.Get(path);
  if (!result) return std::nullopt;
  return Response{result->status, std::move(result->body)};
}

}  // namespace

class Server::Implementation : public httplib::Server {
 public:
  std::jthread listener;

 private:
  // The library's own time limit starts anew with each byte. This one holds for the whole request.
  bool process_and_close_socket(socket_t socket) override {
    bool closed = false;
    const bool served = httplib::detail::process_client_socket(
        socket, kClientSeconds, 0, kClientSeconds, 0, kClientSeconds * 1000, Clock::now(),
        [&](httplib::Stream& stream) {
          return process_request(stream, "", 0, "", 0, /*close_connection=*/true, closed, nullptr);
        });
    ::close(socket);
    return served;
  }
};

Server::Server(std::function<Response(const Request&)> handler)
    : implementation_(std::make_unique<Implementation>()) {
  implementation_->new_task_queue = [] { return new httplib::ThreadPool(2, kMaxThreads, kMaxWaiting); };
  implementation_->set_payload_max_length(kMaxBodyBytes);
  // The library's default, SO_REUSEPORT, would let two jobs share a port without knowing.
  implementation_->set_socket_options([](socket_t socket) {
    const int yes = 1;
    ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  });
  const auto serve = [handler = std::move(handler)](const httplib::Request& in, httplib::Response& out) {
    const std::string authorization = in.get_header_value("Authorization");
    const Response response =
        handler({in.method,
                 in.path,
                 {in.params.begin(), in.params.end()},
                 authorization.starts_with(kBearer) ? authorization.substr(kBearer.size()) : ""});
    out.status = response.status;
    out.set_content(response.body, response.content_type);
  };
  implementation_->Get(".*", serve).Post(".*", serve);
}

Server::~Server() {
  implementation_->stop();
  if (implementation_->listener.joinable()) implementation_->listener.join();
}

std::optional<int> Server::bind(const std::string& address, int port) {
  implementation_->stop();  // stop() clears an earlier failure to bind.
  if (port != 0) return implementation_->bind_to_port(address, port) ? std::optional(port) : std::nullopt;
  const int chosen = implementation_->bind_to_any_port(address);
  return chosen > 0 ? std::optional(chosen) : std::nullopt;
}

void Server::start() {
  implementation_->listener = std::jthread([this] { implementation_->listen_after_bind(); });
  implementation_->wait_until_ready();
}

std::vector<std::optional<Response>> ask_all(const std::vector<std::string>& addresses,
                                             const Request& request, Seconds timeout) {
  std::vector<std::optional<Response>> answers(addresses.size());
  // Each address gets a thread, so that the time does not grow with the number of silent ones.
  std::vector<std::jthread> threads(addresses.size());
  for (std::size_t i = 0; i < addresses.size(); ++i) {
    threads[i] = std::jthread([&, i] { answers[i] = ask(addresses[i], request, timeout); });
  }
  threads.clear();
  return answers;
}

}  // namespace lockstep::http
