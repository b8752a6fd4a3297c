// An HTTP server that computes and allocates for each request. The argument is its port.
package main

import (
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"strconv"
)

//go:noinline
func checksum(seed int) int {
	words := map[string]int{}
	for step := 0; step < 3000; step++ {
		words[strconv.Itoa(seed*step%977)] += step
	}
	return len(words)
}

func handle(response http.ResponseWriter, request *http.Request) {
	fmt.Fprintln(response, checksum(len(request.RemoteAddr)))
}

func main() {
	listener, err := net.Listen("tcp", "127.0.0.1:"+os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("ready")
	log.Fatal(http.Serve(listener, http.HandlerFunc(handle)))
}
