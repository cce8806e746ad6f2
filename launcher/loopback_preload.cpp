// With this library in LD_PRELOAD, a socket that would listen on every interface listens on loopback.

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's names are reserved
extern "C" int bind(int socket, const sockaddr* address, socklen_t length) noexcept {
  sockaddr_in four{};
  sockaddr_in6 six{};
  const void* bound = address;
  if (address->sa_family == AF_INET) {
    four = *reinterpret_cast<const sockaddr_in*>(address);
    if (four.sin_addr.s_addr == INADDR_ANY) four.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    bound = &four;
    length = sizeof four;
  } else if (address->sa_family == AF_INET6) {
    six = *reinterpret_cast<const sockaddr_in6*>(address);
    if (IN6_IS_ADDR_UNSPECIFIED(&six.sin6_addr)) six.sin6_addr.s6_addr[15] = 1;  // ::1
    bound = &six;
    length = sizeof six;
  }
  return static_cast<int>(::syscall(SYS_bind, socket, bound, length));
}
